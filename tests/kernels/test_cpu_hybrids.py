"""The native kernels of recurrent layers and latent attention, on each instruction set."""

import random

import pytest
import torch

from nybble_kernels.batch import NO_SLOT
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor.checks import check_case
from nybble_kernels.doctor.hybrid_cases import ConvShape, DeltaShape, StateEntry, hybrid_cases, state_batch
from tests.builders import make_batch, randn, relative_error, shuffled_tables
from tests.kernels.test_cpu import FLOATS, ROUNDING, among_nans, backends

MAX_DRAFTS = 3
# 76 columns are whole strips, a whole vector and part of one. 530 channels are two tasks.
DELTA = DeltaShape(num_key_heads=2, num_value_heads=4, key_dim=10, value_dim=76)
SHAPES = [DELTA, ConvShape(num_channels=530, kernel_size=4), ConvShape(num_channels=7, kernel_size=2)]


def new_slots(ops, shape, num_slots):
    cache = ops.new_slot_cache(num_slots, shape.slot_size(MAX_DRAFTS), MAX_DRAFTS)
    cache.slots.fill_(torch.nan)
    return cache


def step(ops, shape, x, cache, entries):
    return shape.bind(ops, among_nans(x), cache, state_batch(entries))()


def in_one_step(ops, shape, x):
    return step(ops, shape, x, new_slots(ops, shape, 1), [StateEntry(len(x), NO_SLOT, 0)])


def test_the_cases_of_doctor_pass(native):
    ops = CpuBackend(num_threads=2, native=native)
    results = [check_case(ops, case, bandwidth=None) for case in hybrid_cases(128)]
    assert {result.op: result.failure for result in results if result.failure} == {}


@pytest.mark.parametrize("shape", SHAPES)
def test_chunks_batches_drafts_and_snapshots_change_no_bit(native, shape):
    (ops, reference), rng = backends(native), random.Random(0)
    texts = [randn(70, shape.input_width, seed=seed) for seed in range(3)]
    expected = [in_one_step(CpuBackend(num_threads=1, native=native), shape, x) for x in texts]
    assert relative_error(expected[0], in_one_step(reference, shape, texts[0])) < ROUNDING

    cache = new_slots(ops, shape, 2 * len(texts))
    progress = dict.fromkeys(range(len(texts)), (0, NO_SLOT, 0))  # rows done, their slot, and its accepted drafts
    while progress:
        chosen = rng.sample(sorted(progress), rng.randint(1, len(progress)))
        entries, parts, wanted = [], [], []
        for seq in chosen:
            start, source, num_accepted = progress.pop(seq)
            num_known, num_drafts = rng.choice([1, 1, 2, 19]), rng.randint(0, MAX_DRAFTS)
            end = min(70, start + num_known + rng.randint(0, num_drafts))  # the drafts after it are wrong
            num_known = min(num_known, end - start)
            wrong = randn(start + num_known + num_drafts - end, shape.input_width, seed=9)
            slot = 2 * seq + rng.randrange(2)
            entries.append(StateEntry(num_known + num_drafts, source, slot, num_accepted, num_drafts))
            parts.append(torch.cat([texts[seq][start:end], wrong]))
            wanted.append(expected[seq][start:end])
            if end < 70:
                progress[seq] = (end, slot, end - start - num_known)

        unwritten = [slot for slot in range(len(cache.slots)) if slot not in [entry.slot for entry in entries]]
        before = cache.slots[unwritten].view(torch.int32)
        outputs = step(ops, shape, torch.cat(parts), cache, entries).split([len(part) for part in parts])
        assert all(torch.equal(out[: len(own)], own) for out, own in zip(outputs, wanted, strict=True))
        assert torch.equal(cache.slots[unwritten].view(torch.int32), before)


def test_the_delta_rule_takes_saturated_gates_and_zero_keys(native):
    x = randn(40, DELTA.input_width)
    _, k, _, a, b = x.split(DELTA.widths, dim=1)
    k[::7] = 0
    a[::3] *= 200
    b[::4] *= 200
    assert relative_error(*(in_one_step(ops, DELTA, x) for ops in backends(native))) < ROUNDING


@pytest.mark.parametrize("kv_dtype", [*FLOATS, torch.int8])
def test_latent_attention_matches_and_ignores_chunks_and_batches(native, kv_dtype):
    ops, reference = backends(native, kv_dtype=kv_dtype)
    num_heads, latent_dim, rope_dim, lengths = 3, 20, 6, [270, 21]
    widths = [num_heads * latent_dim, num_heads * rope_dim, latent_dim, rope_dim]
    texts = [randn(length, sum(widths), seed=length) for length in lengths]
    tables, num_blocks = shuffled_tables(lengths)

    def run(backend, steps):
        cache = backend.new_latent_cache(num_blocks, latent_dim, rope_dim)
        for pages in (cache.keys, cache.values):
            pages.view(torch.uint8).fill_(0xFF)  # NaN in every float type
        outputs = [[], []]
        for spans in steps:
            x = among_nans(torch.cat([text[span.start : span.stop] for text, span in zip(texts, spans, strict=False)]))
            batch = make_batch(spans, tables[: len(spans)])
            out = backend.latent_attention(*x.split(widths, dim=1), cache, batch, group=0, scale=0.3)
            for own, part in zip(outputs, out.split([len(span) for span in spans]), strict=False):
                own.append(part)
        return torch.cat(outputs[0] + outputs[1])

    whole = [[range(270), range(21)]]
    chunks = [[range(250), range(1)], [range(250, 259), range(1, 20)], [range(259, 260), range(20, 21)]]
    actual = run(ops, whole)
    assert relative_error(actual, run(reference, whole)) < ROUNDING
    assert torch.equal(run(ops, [*chunks, [range(260, 270)]]), actual)
