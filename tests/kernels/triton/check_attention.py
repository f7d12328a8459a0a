"""`attention` against the reference. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.reference.attention import write_pages
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.triton import attention
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.context_parts import Partition
from tests.builders import (
    as_second_group,
    make_batch,
    randn,
    relative_error,
    shuffled_tables,
    without_pages_before_window,
)

MIXED = [range(70, 71), range(0, 37), range(15, 16), range(60, 83), range(0, 1)]
DECODING = [range(0, 1), range(15, 16), range(16, 17), range(130, 131)]
WILD_BLOCK = 2**30  # following it would crash


@pytest.fixture
def check_attention(device, dtype, guarded):
    def check(spans, num_heads, num_kv_heads, head_dim, *, window=None, gain=1.0, kv_dtype=dtype, **options):
        backend, reference = TritonBackend(device, dtype=dtype, kv_dtype=kv_dtype), ReferenceBackend(kv_dtype=kv_dtype)
        tables, num_blocks = shuffled_tables([span.stop for span in spans])
        ours, theirs = (b.new_kv_cache(num_blocks, num_kv_heads, head_dim) for b in (backend, reference))

        # Every slot is NaN but those of the earlier positions.
        past = make_batch([range(span.start) for span in spans], tables).page_tables[0].slots.long()
        for seed, (our_pages, their_pages) in enumerate([(ours.keys, theirs.keys), (ours.values, theirs.values)]):
            contents = randn(len(past), num_kv_heads, head_dim, seed=seed).to(dtype)
            write_pages(their_pages, past, contents)
            our_pages.copy_(their_pages)

        batch = make_batch(spans, tables)
        widths = [heads * head_dim for heads in (num_heads, num_kv_heads, num_kv_heads)]
        qkv = (gain * randn(len(batch.positions), sum(widths), seed=2)).to(dtype)
        settings = {"scale": head_dim**-0.5, "window": window}
        expected = reference.attention(*qkv.split(widths, dim=1), theirs, batch, group=0, **settings, **options)
        if "sinks" in options:
            options["sinks"] = guarded(options["sinks"])

        (pages,) = batch.page_tables
        for row, span, table in zip(pages.block_tables, spans, tables, strict=True):
            row[len(table) :] = WILD_BLOCK
            row[: len(table)] = torch.tensor(without_pages_before_window(table, span, window, WILD_BLOCK))
        moved = replace(
            batch,
            positions=guarded(batch.positions, margin=1),
            seq_starts=guarded(batch.seq_starts, margin=1),
            page_tables=(replace(pages, slots=guarded(pages.slots, 1), block_tables=guarded(pages.block_tables, 1)),),
        )
        q, k, v = guarded(qkv, margin=16).split(widths, dim=1)
        out = backend.attention(q, k, v, ours, moved, group=0, **settings, **options)

        assert out.dtype == dtype
        # Softmax weights and results are each rounded by up to eps / 2. Early tokens, which average few
        # values, are up to ten times the RMS.
        assert relative_error(out, expected) < 8 * torch.finfo(dtype).eps
        for our_pages, their_pages in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
            torch.testing.assert_close(our_pages.cpu(), their_pages, rtol=0, atol=0, equal_nan=True)

    return check


@pytest.mark.parametrize("spans", [MIXED, DECODING], ids=["mixed", "decoding"])
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim"),
    [(2, 2, 16), (6, 2, 80), (7, 1, 96), (4, 1, 128), (2, 1, 256), (19, 1, 8)],
)
def test_heads_of_any_grouping_and_width(check_attention, spans, num_heads, num_kv_heads, head_dim):
    check_attention(spans, num_heads, num_kv_heads, head_dim)


@pytest.mark.parametrize("spans", [MIXED, DECODING, [range(140)]], ids=["mixed", "decoding", "prompt"])
@pytest.mark.parametrize("window", [1, 16, 41])
def test_sliding_windows(check_attention, spans, window):
    check_attention(spans, 3, 1, 16, window=window)


@pytest.mark.parametrize("spans", [[range(20), range(40, 41)], [range(1), range(40, 41)]], ids=["mixed", "decoding"])
@pytest.mark.parametrize("feature", ["sinks", "soft cap", "heads of 512"])
def test_the_newer_families_attention(check_attention, spans, feature):
    if feature == "sinks":  # one of them outweighs everything, and one nothing
        check_attention(spans, 4, 2, 16, sinks=torch.tensor([1.0, 60.0, -60.0, 3.0]))
    elif feature == "soft cap":  # which must leave the sinks alone
        check_attention(spans, 2, 1, 16, gain=2.0, soft_cap=1.5, sinks=torch.tensor([3.0, -torch.inf]))
    else:
        check_attention(spans, 2, 1, 512)


@pytest.mark.parametrize("options", [{}, {"sinks": torch.tensor([2.0, 0.0])}], ids=["plain", "sinks"])
def test_parts_that_a_window_leaves_empty_add_nothing_and_a_sink_counts_once(check_attention, options):
    check_attention([range(2000, 2001)], 2, 1, 16, window=16, **options)


@pytest.mark.parametrize(("programs", "window"), [(1, None), (1, 1), (1, 256), (1024, None), (1024, 300)])
def test_long_contexts_are_split_and_merged(check_attention, monkeypatch, programs, window):
    monkeypatch.setattr(attention, "_TARGET_PROGRAMS", programs)
    check_attention([range(p, p + 1) for p in (255, 256, 400, 3)], 2, 1, 16, window=window)


@pytest.mark.parametrize("spans", [MIXED, [*DECODING, range(300, 301)]], ids=["mixed", "decoding"])
@pytest.mark.parametrize(("head_dim", "window"), [(16, None), (21, 41)])
def test_an_8_bit_cache(check_attention, spans, head_dim, window):
    check_attention(spans, 4, 2, head_dim, window=window, kv_dtype=torch.int8)


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_one_stream_fills_the_card_whatever_the_longest_context(device, guarded, monkeypatch, kv_heads):
    backend, merge_parts, working = TritonBackend(device, dtype=torch.float16), attention.merge_parts, []

    def count_and_merge(parts, masses, *arguments):
        working.append(int(masses.isfinite().sum()))  # of one query head a KV head, and NaN until written
        return merge_parts(parts, masses, *arguments)

    monkeypatch.setattr(attention, "merge_parts", count_and_merge)
    cache = backend.new_kv_cache(1, kv_heads, 16)
    for seed, pages in enumerate((cache.keys, cache.values)):
        pages.copy_(randn(*pages.shape, seed=seed))
    qkv = randn(3, 1, kv_heads * 16).to(device, torch.float16)
    batches = [make_batch([range(1999, 2000)], [[0] * (limit // KV_BLOCK)], device=device) for limit in (2048, 131072)]
    short, long = (backend.attention(*qkv, cache, batch, group=0, scale=0.3, window=None) for batch in batches)
    assert min(working) >= 64 and torch.equal(short, long)


def test_parts_grow_once_there_are_enough(check_attention, monkeypatch):
    monkeypatch.setattr(attention, "partition", lambda *_: Partition(positions=16, max_parts=3))
    check_attention([range(p, p + 1) for p in (47, 48, 49, 400)], 2, 1, 16)


def test_the_heads_of_llama_8b(check_attention):
    check_attention([range(300, 301)], 32, 8, 128)


@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
def test_a_decoding_token_gets_the_same_bits_in_any_batch(device, dtype, kv_dtype, monkeypatch):
    monkeypatch.setattr(attention, "_TARGET_PROGRAMS", 3)  # alone it has three programs, and in the batch one
    backend, spans = TritonBackend(device, dtype=dtype, kv_dtype=kv_dtype), [range(p, p + 1) for p in (200, 5, 70)]
    tables, num_blocks = shuffled_tables([span.stop for span in spans])
    cache = backend.new_kv_cache(num_blocks, 1, 16)
    for seed, pages in enumerate((cache.keys, cache.values)):
        slots = torch.arange(num_blocks * KV_BLOCK, device=device)
        write_pages(pages, slots, randn(len(slots), 1, 16, seed=seed).to(device))
    qkv = randn(3, 3, 16).to(device, dtype)
    alone, together = (
        backend.attention(
            *qkv[:, :n], cache, make_batch(spans[:n], tables[:n], device=device), group=0, scale=0.3, window=None
        )
        for n in (1, 3)
    )
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("spans", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_neither_another_group_nor_pages_that_left_the_window_reach_the_result(backend, device, dtype, spans):
    tables, spare = shuffled_tables([span.stop for span in spans])
    cache = backend.new_kv_cache(spare + 1, 1, 16)  # the spare block stays NaN
    for seed, pages in enumerate((cache.keys, cache.values)):
        pages[:spare] = randn(spare, 1, KV_BLOCK, 16, seed=seed)
    held = [without_pages_before_window(table, span, 17, spare) for table, span in zip(tables, spans, strict=True)]
    whole = make_batch(spans, tables, device=device)
    freed = as_second_group(make_batch(spans, held, device=device), spare)
    qkv = randn(3, len(whole.positions), 16).to(device, dtype)
    actual = backend.attention(*qkv, cache, freed, group=1, scale=0.3, window=17)
    assert torch.equal(actual, backend.attention(*qkv, cache, whole, group=0, scale=0.3, window=17))


def test_sequences_that_fill_their_programs_exactly(check_attention):
    check_attention([range(32), range(64), range(3, 4), range(1, 32)], 2, 1, 16, window=1000)


def test_scores_beyond_the_range_of_fp16(check_attention):
    check_attention([range(40)], 2, 1, 64, gain=300.0)
