"""What an `LLM` borrows from the program that it runs in: torch's threads, and memory.

torch keeps a thread count for each thread that computes, and a default for the threads that have not yet done so.
`set_num_threads` sets both. So an engine's thread can keep a count of its own while the program gets its count back.
"""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nybble_model.errors import NybbleError
from nybble_model.host import release_freed_memory

_LOADING = threading.Lock()  # or one load could take another's temporary count for the program's


@contextmanager
def loading() -> Iterator[None]:
    """Load an engine within this. It restores torch's thread count, and frees what a refused load has taken."""
    earlier_error = sys.exception()
    with _LOADING:
        num_threads = torch.get_num_threads()
        try:
            yield
        except (NybbleError, KeyboardInterrupt) as error:
            _drop_locals(error, earlier_error)
            release_memory()
            raise
        finally:
            torch.set_num_threads(num_threads)


def keep_thread_count(num_threads: int) -> None:
    """Make the calling thread compute on that many threads, whatever other threads set later."""
    torch.get_num_threads()  # a thread takes the default at its first use of torch, which must not come later
    torch.set_num_threads(num_threads)


def release_memory() -> None:
    """Give the memory of a dropped engine back to the system, and to the GPU's driver."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    release_freed_memory()


def _drop_locals(error: BaseException | None, earlier_error: BaseException | None) -> None:
    """A notebook keeps the last traceback, whose frames would keep the weights."""
    while error is not None and error is not earlier_error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
