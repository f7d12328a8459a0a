"""Fixtures of the check_*.py files. Loading them must not import Triton into the main test process."""

import math
import os
import zlib

import pytest
import torch

GUARD_BYTES = 1 << 14


def pytest_collection_modifyitems(items):
    """The interpreter is slow, so there each row of a table runs in one of the two dtypes, unless BOTH_DTYPES=1."""
    if os.environ.get("TRITON_INTERPRET") == "1" and os.environ.get("BOTH_DTYPES") != "1":
        items[:] = filter(_is_sampled, items)


def _is_sampled(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "dtype" not in params or len(params) == 1:
        return True
    row = item.name.replace("fp16", "").replace("bf16", "")
    chosen = (torch.float16, torch.bfloat16)[zlib.crc32(row.encode()) % 2]
    return params["dtype"] == chosen or row == item.name


@pytest.fixture
def device():
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def backend(device, dtype, guarded):
    from nybble_kernels.triton.backend import TritonBackend

    return TritonBackend(device, dtype=dtype)


@pytest.fixture
def guarded(monkeypatch, device):
    """Makes `torch.empty` return NaN amid more NaN, and fails the test if anything writes to the surroundings.

    That covers the back end's own weights, pages, scratch and results. The fixture's value copies a tensor
    into such a buffer; a matrix becomes a column slice, with `margin` NaN on either side of each row.
    """
    buffers = []

    def empty(shape, *, dtype, device):
        # All ones is NaN in every float type, and -1 as an index.
        size = math.prod(shape) * dtype.itemsize
        buffers.append(torch.full((size + 2 * GUARD_BYTES,), 0xFF, dtype=torch.uint8, device=device))
        return buffers[-1][GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def copy(tensor, margin=0):
        *rows, width = tensor.shape
        wide = empty((*rows, width + 2 * margin), dtype=tensor.dtype, device=device)
        return wide[..., margin : margin + width].copy_(tensor)

    monkeypatch.setattr(torch, "empty", empty)
    yield copy
    for buffer in buffers:
        assert (buffer[:GUARD_BYTES] == 0xFF).all() and (buffer[-GUARD_BYTES:] == 0xFF).all(), "a write out of bounds"
