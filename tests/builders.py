"""Small seeded inputs for the kernel tests, which are those of `nybble doctor`, and a measure of error."""

from dataclasses import replace

import torch

from nybble_kernels.batch import KV_BLOCK, PageTable, make_batch
from nybble_kernels.doctor.inputs import randn, random_affine, random_codebook, random_transform, shuffled_tables

__all__ = [
    "as_second_group",
    "make_batch",
    "randn",
    "random_affine",
    "random_codebook",
    "random_transform",
    "relative_error",
    "shuffled_tables",
    "without_pages_before_window",
]


def as_second_group(batch, other_block):
    """The batch with its pages in cache group 1, whose tables share one buffer with group 0's as the server's do.

    Group 0 names only `other_block`.
    """
    (table,) = batch.page_tables
    buffer = torch.stack([torch.full_like(table.block_tables, other_block), table.block_tables], dim=1)
    other = PageTable(slots=torch.full_like(table.slots, other_block * KV_BLOCK), block_tables=buffer[:, 0])
    return replace(batch, page_tables=(other, replace(table, block_tables=buffer[:, 1])))


def without_pages_before_window(table, span, window, other_block):
    """A block table whose pages that `span` cannot see have been given away, and now name `other_block`."""
    num_freed = max(0, span.start + 1 - window) // KV_BLOCK if window else 0
    return [other_block] * num_freed + table[num_freed:]


def relative_error(actual, expected):
    """The largest error as a share of the expected RMS. NaN, which fails any bound, if `actual` has one."""
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).abs().max() / expected.square().mean().sqrt()).item()
