"""The short convolution and the delta rule against the reference. Run by test_kernels.py."""

from dataclasses import replace

import pytest
import torch

from nybble_kernels.batch import NO_SLOT, StateTable
from nybble_kernels.doctor.checks import scaled_error, tolerance
from nybble_kernels.doctor.hybrid_cases import ConvShape, DeltaShape, StateEntry, state_batch
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.triton import delta_chunks, delta_rule
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.fusion import fuse_for_gpu
from tests.builders import randn
from tests.kernels.oplist.passes import describe

MAX_DRAFTS, NUM_SLOTS = 3, 5
WILD = 2**30  # following it would crash
CONV = ConvShape(num_channels=70, kernel_size=4)
DELTA = DeltaShape(num_key_heads=1, num_value_heads=2, key_dim=20, value_dim=36)
REAL_DELTA = DeltaShape(num_key_heads=1, num_value_heads=1, key_dim=128, value_dim=128)

# Slot 0 becomes a snapshot, whose drafts a long entry and a short one accept in different parts. Entries have fewer
# rows than a convolution keeps, too few for a chunk and just enough, one whole chunk, and more than two.
STEPS = [
    [StateEntry(19, NO_SLOT, 0, num_drafts=3), StateEntry(1, NO_SLOT, 3), StateEntry(32, NO_SLOT, 4)],
    [StateEntry(2, 3, 3, 0, 1), StateEntry(69, 0, 1, 2, 2), StateEntry(5, 4, 4), StateEntry(2, 0, 2, 3, 1)],
    [StateEntry(3, 1, 1, 1, 2), StateEntry(17, 2, 2, 1), StateEntry(1, 3, 3, 1), StateEntry(1, 4, 4)],
]


def new_slots(ops, shape):
    cache = ops.new_slot_cache(NUM_SLOTS, shape.slot_size(MAX_DRAFTS), MAX_DRAFTS)
    cache.slots.fill_(torch.nan)
    return cache


def padded_batch(entries, device, *, only_decodes=False):
    """As a graph holds it: with two rows of padding, and padding entries that name no slot and hold anything else."""
    real = state_batch(entries, device)
    num_tokens = real.size.num_tokens + 2
    num_padding = num_tokens - len(entries) if only_decodes else 1
    fields = {}
    for name in ("starts", "sources", "slots", "num_accepted", "num_drafts"):
        column = getattr(real.states, name)
        fields[name] = torch.cat([column, column.new_full((num_padding,), NO_SLOT if name == "slots" else WILD)])
    token_ids = real.token_ids.new_zeros(num_tokens)
    return replace(real, token_ids=token_ids, seq_starts=fields["starts"], states=StateTable(**fields))


def step(ops, shape, x, cache, entries, guarded, **layout):
    """The entries' outputs. Checks that no other slot changes."""
    others = [slot for slot in range(NUM_SLOTS) if slot not in [entry.slot for entry in entries]]
    before = cache.slots[others].view(torch.int32)
    rows = guarded(torch.cat([x, torch.full_like(x[:1], torch.nan).expand(2, -1)]), margin=8)
    y = shape.bind(ops, rows, cache, padded_batch(entries, ops.device, **layout))()
    assert torch.equal(cache.slots[others].view(torch.int32), before)
    return y[: len(x)].cpu()


def check_steps(backend, guarded, shape, steps, edit=lambda x: None):
    reference = ReferenceBackend()
    ours, theirs = new_slots(backend, shape), new_slots(reference, shape)
    for seed, entries in enumerate(steps):
        x = randn(sum(entry.num_rows for entry in entries), shape.input_width, seed=seed).to(backend.dtype)
        edit(x)
        expected = shape.bind(reference, x.float(), theirs, state_batch(entries))()
        actual = step(backend, shape, x, ours, entries, guarded)
        # A head that has just forgotten everything may give less than fp16 holds.
        is_held = expected.square().mean(1).sqrt() > torch.finfo(torch.float16).tiny
        assert actual.isfinite().all()
        assert scaled_error(actual[is_held], expected[is_held]) < tolerance(backend.dtype)


@pytest.mark.parametrize("shape", [CONV, ConvShape(num_channels=530, kernel_size=2), DELTA], ids=["4", "2", "delta"])
def test_prompts_drafts_and_snapshots_beside_padding(backend, dtype, guarded, shape, monkeypatch):
    # So that the table takes two passes, and a program two entries.
    monkeypatch.setattr(delta_chunks, "_TABLE_BLOCK", type(delta_chunks._TABLE_BLOCK)(2))
    monkeypatch.setattr(delta_chunks, "_SCAN_PROGRAMS", 1)
    check_steps(backend, guarded, shape, STEPS)


def test_a_state_that_outgrows_the_registers_is_taken_in_parts(device, guarded, monkeypatch):
    monkeypatch.setattr(delta_rule, "_MAX_TILE", 32 * 32)
    steps = [[StateEntry(3, NO_SLOT, 1, num_drafts=2)], [StateEntry(2, 1, 1, 2, 1)], [StateEntry(1, 1, 1, 1)]]
    check_steps(TritonBackend(device, dtype=torch.float16), guarded, DELTA, steps)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("inputs", ["saturated", "repeated"])
def test_the_delta_rule_at_its_extremes(backend, dtype, guarded, inputs):
    def saturate(x):
        _, k, v, a, b = x.split(REAL_DELTA.widths, dim=1)
        k[::7] = 0
        v[::7] *= 100
        a[::5] *= 2000
        b[::4] *= 200

    def repeat(x):
        """A run of one token in a head that hardly forgets, which makes a chunk's system as hard as it gets."""
        q, k, _, a, b = x.split(REAL_DELTA.widths, dim=1)
        q[:], k[:], a[:], b[:] = k[0].clone(), k[0].clone(), -6, 1

    steps = [[StateEntry(99, NO_SLOT, 0, num_drafts=3)], [StateEntry(2, 0, 0, 1)]]
    check_steps(backend, guarded, REAL_DELTA, steps, saturate if inputs == "saturated" else repeat)


@pytest.mark.parametrize("shape", [CONV, DELTA], ids=["convolution", "delta"])
def test_decoding_has_the_same_bits_with_drafts_and_in_a_batch(backend, dtype, guarded, shape):
    x, wrong = (randn(7, shape.input_width, seed=seed).to(dtype) for seed in range(2))

    def decode(cache, rows, *entries):
        return step(backend, shape, torch.cat(rows), cache, entries, guarded, only_decodes=True)

    cache = new_slots(backend, shape)
    plain = torch.cat([decode(cache, [x[t : t + 1]], StateEntry(1, 0 if t else NO_SLOT, 0)) for t in range(7)])

    cache = new_slots(backend, shape)
    first = decode(cache, [x[:3], wrong[:1]], StateEntry(4, NO_SLOT, 2, num_drafts=3))
    second = decode(cache, [wrong[:1], x[3:6]], StateEntry(1, NO_SLOT, 0), StateEntry(3, 2, 2, 2, 2))
    third = decode(cache, [x[6:], wrong[:1]], StateEntry(1, 2, 4, 2), StateEntry(1, 0, 0))
    assert torch.equal(torch.cat([first[:3], second[1:], third[:1]]), plain)


@pytest.mark.parametrize(
    ("columns", "kind", "num_parts"),
    [([(0, 20), (20, 40), (40, 70)], "silu", 1), ([(50, 70), (0, 20), (20, 50)], None, 2), ([(3, 73)], "gelu", 1)],
)
def test_a_convolution_takes_in_its_concatenations_and_its_activation(
    backend, dtype, guarded, columns, kind, num_parts
):
    taps, cache = guarded(randn(4, 70)), new_slots(backend, CONV)
    batch = state_batch([StateEntry(5, NO_SLOT, 0), StateEntry(2, NO_SLOT, 1)], backend.device)
    batch = replace(batch, hidden=guarded(randn(7, 80).to(dtype), margin=3))

    def forward(batch):
        x, *others = (batch.hidden[:, first:end] for first, end in columns)
        for part in others:
            x = backend.concat(x, part)
        y = backend.causal_conv(x, taps, cache, batch)
        return y if kind is None else backend.activate(y, kind)

    op_list = fuse_for_gpu(backend.record(forward, batch))
    assert describe(op_list) == "Convolve" and len(op_list.ops[0].parts) == num_parts
    fused, fused_slots = backend.replay(op_list, batch), cache.slots[:2, : 3 * 70].clone()
    cache.slots.fill_(torch.nan)
    assert torch.equal(fused, forward(batch)) and torch.equal(fused_slots, cache.slots[:2, : 3 * 70])
