"""Counts the bytes of huggingface_hub's downloads, which report only to something that looks like a tqdm bar."""

from typing import Any, Self

from nybble_model.progress.stages import Stage


def byte_counter(download: Stage) -> Any:
    """A `tqdm_class`, all of whose files advance one stage."""

    class FileCounter:
        """A file's bytes are reported twice: as they are received, and as they are written, which may be much later."""

        def __init__(self, *, total: int | None = None, **_: object) -> None:
            self.total = total
            self._received_bytes = 0
            self._written_bytes = 0
            self._counted_bytes = 0

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *_: object) -> None:
            pass

        def update(self, nbytes: int) -> None:
            self._written_bytes += nbytes
            self._count()

        def update_transfer(self, nbytes: int) -> None:
            self._received_bytes += nbytes
            self._count()

        def set_postfix_str(self, *_: object, **__: object) -> None:
            pass

        set_transfer_postfix_str = set_postfix_str

        def _count(self) -> None:
            nbytes = max(self._received_bytes, self._written_bytes)
            if nbytes > self._counted_bytes:
                download.advance(nbytes - self._counted_bytes)
                self._counted_bytes = nbytes

    return FileCounter
