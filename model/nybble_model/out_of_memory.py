"""Recognizes a failed allocation, which every library reports in its own way."""

import contextlib
from collections.abc import Iterator

from nybble_model.errors import NybbleError, first_line

# These have no exception type of their own. torch.OutOfMemoryError is a RuntimeError that says the first.
_SIGNS = (
    "out of memory",  # CUDA's runtime and driver, through torch, Triton or NCCL
    "allocate memory",  # torch's CPU allocator, and mmap
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
    "Failed to CUDA calloc",  # NCCL
)


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """The error, or the one behind it, that reports a lack of memory. A graph capture raises another on top."""
    while error is not None and not isinstance(error, NybbleError):
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return error
        if isinstance(error, RuntimeError | OSError) and any(sign in str(error) for sign in _SIGNS):
            return error
        error = error.__context__
    return None


def explained(error: Exception, what: str, remedy: str) -> NybbleError | None:
    """The error to show if memory ran out. `what` says so, as in "Rank 0 ran out of memory while loading"."""
    if type(error).__name__ == "OutOfResources":  # Triton's, which may not be installed
        return NybbleError(
            f"A kernel needs more shared memory or registers than this GPU has ({first_line(error)}).",
            "Run `nybble doctor --tune` to choose tiles that fit it, or pass --backend reference.",
        )
    cause = failed_allocation(error)
    return None if cause is None else NybbleError(f"{what} ({_first_sentences(cause)}).", remedy)


@contextlib.contextmanager
def explaining(what: str, remedy: str) -> Iterator[None]:
    """Turn a lack of memory inside the block into the error that `explained` gives."""
    try:
        yield
    except Exception as error:
        explanation = explained(error, what, remedy)
        if explanation is None:
            raise
        raise explanation from None


def _first_sentences(error: BaseException) -> str:
    """torch's begin with the sizes that were asked for and free, and go on for a paragraph."""
    return ". ".join(first_line(error).split(". ")[:3])
