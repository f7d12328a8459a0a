"""The threads and the memory of a long computation."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nybble_model.backends import is_out_of_memory
from nybble_model.errors import NybbleError, first_line
from nybble_model.host import release_freed_memory, usable_cpus


@contextmanager
def computing(threads: int | None, remedy: str) -> Iterator[None]:
    """Run without gradients on that many threads. Running out of memory becomes a NybbleError with `remedy`.

    Afterwards its memory goes back to the system, because a server may size its KV cache by what is free.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(threads or usable_cpus())
    try:
        with torch.no_grad(), _in_float32():
            yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise NybbleError(f"Memory ran out ({first_line(error)}).", remedy) from None
    finally:
        torch.set_num_threads(before)
        _release_memory()


@contextmanager
def _in_float32() -> Iterator[None]:
    """Set aside the autocast and the default dtype of a notebook that trains, which would change the result."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)


def _release_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()  # tensors in reference cycles
        torch._C._cuda_clearCublasWorkspaces()  # each keeps a whole cached block from being freed
        torch.cuda.empty_cache()
    release_freed_memory()
