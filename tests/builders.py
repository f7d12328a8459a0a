"""Small seeded inputs for the kernel tests, which are those of `nybble doctor`, and a measure of error."""

from nybble_kernels.batch import make_batch
from nybble_kernels.doctor.inputs import randn, random_affine, random_codebook, random_transform, shuffled_tables

__all__ = [
    "make_batch",
    "randn",
    "random_affine",
    "random_codebook",
    "random_transform",
    "relative_error",
    "shuffled_tables",
]


def relative_error(actual, expected):
    """The largest error as a share of the expected RMS. NaN, which fails any bound, if `actual` has one."""
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).abs().max() / expected.square().mean().sqrt()).item()
