"""`latent_attention` and `head_linear` against the reference. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.doctor.checks import scaled_error, tolerance
from nybble_kernels.reference.attention import write_pages
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.weights import DenseWeight
from tests.builders import as_second_group, make_batch, randn, shuffled_tables

WILD_BLOCK = 2**30  # following it would crash
MIXED = [range(70, 71), range(0, 19), range(60, 67)]
DECODING = [range(0, 1), range(16, 17), range(270, 271)]


def attend(ops, spans, num_heads, latent_dim, rope_dim, dtype, place=lambda x, margin: x.float()):
    """Every slot is NaN but those of the earlier positions. A sequence's numbers depend on its length alone."""
    tables, num_blocks = shuffled_tables([span.stop for span in spans])
    cache = ops.new_latent_cache(num_blocks, latent_dim, rope_dim)
    widths = [num_heads * latent_dim, num_heads * rope_dim, latent_dim, rope_dim]
    past = make_batch([range(span.start) for span in spans], tables, device=ops.device).page_tables[0].slots
    for pages, width in ((cache.keys, rope_dim), (cache.values, latent_dim)):
        contents = torch.cat([randn(span.start, 1, width, seed=span.stop) for span in spans])
        write_pages(pages, past, contents.to(ops.device, dtype))

    batch = make_batch(spans, tables, device=ops.device)
    for row, table in zip(batch.page_tables[0].block_tables, tables, strict=True):
        row[len(table) :] = WILD_BLOCK
    x = torch.cat([randn(len(span), sum(widths), seed=span.stop) for span in spans]).to(dtype)
    batch, scale = as_second_group(batch, 2**26), (latent_dim + rope_dim) ** -0.5
    return ops.latent_attention(*place(x, margin=16).split(widths, dim=1), cache, batch, group=1, scale=scale).cpu()


@pytest.mark.parametrize("spans", [MIXED, DECODING], ids=["mixed", "decoding"])
@pytest.mark.parametrize(("shape", "is_int8"), [((3, 40, 6), False), ((20, 24, 8), True), ((2, 512, 64), False)])
def test_latent_attention(device, dtype, guarded, spans, shape, is_int8):
    kv_dtype = torch.int8 if is_int8 else dtype
    actual = attend(TritonBackend(device, dtype=dtype, kv_dtype=kv_dtype), spans, *shape, dtype, guarded)
    assert scaled_error(actual, attend(ReferenceBackend(kv_dtype=kv_dtype), spans, *shape, dtype)) < tolerance(dtype)


def test_a_decoding_token_has_the_same_bits_alone(device, guarded):
    ops = TritonBackend(device, dtype=torch.float16)
    together, alone = (attend(ops, spans, 3, 40, 6, ops.dtype, guarded) for spans in (DECODING, DECODING[-1:]))
    assert torch.equal(together[-1:], alone)


@pytest.mark.parametrize("num_seqs", [2, 1], ids=["decoding", "prompt"])
def test_padding_writes_no_latent(device, guarded, num_seqs):
    ops = TritonBackend(device, dtype=torch.float16)
    cache, batch = ops.new_latent_cache(1, 16, 16), make_batch([range(1)] * 2, [[0]] * 2, device=device)
    batch.positions[1] = batch.page_tables[0].slots[1] = -1
    batch = batch.first(batch.size._replace(num_seqs=num_seqs))
    x = guarded(randn(2, 16).half())
    y = ops.latent_attention(x, x, x, x, cache, replace(batch, states=None), group=0, scale=1.0)
    assert torch.equal(y[0], x[0])
    assert all(pages[0, 0, 1:].isnan().all() for pages in (cache.keys, cache.values))


@pytest.mark.parametrize(("num_tokens", "num_outputs", "num_inputs"), [(1, 128, 512), (17, 70, 20), (65, 32, 80)])
def test_each_head_has_its_own_matrix(backend, dtype, guarded, num_tokens, num_outputs, num_inputs):
    weight = DenseWeight(randn(3 * num_outputs, num_inputs).to(dtype))
    x, reference = randn(num_tokens, 3 * num_inputs, seed=1).to(dtype), ReferenceBackend()
    actual = backend.head_linear(guarded(x, margin=3), backend.load_experts(weight, None, 3))
    expected = reference.head_linear(x, reference.load_experts(weight, None, 3))
    assert scaled_error(actual.cpu(), expected) < torch.finfo(dtype).eps
