"""The reference ops with recurrent state, against token-by-token arithmetic."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from nybble_kernels.batch import NO_SLOT, StateTable, make_batch
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.slots import conv_slot_size, delta_slot_size

OPS = ReferenceBackend()
KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 4, 8, 6
WIDTHS = [KEY_HEADS * KEY_DIM, KEY_HEADS * KEY_DIM, VALUE_HEADS * VALUE_DIM, VALUE_HEADS, VALUE_HEADS]
DECAY_RATES, DT_BIAS = torch.tensor([0.01, 0.3, 2.0, 500.0]), torch.tensor([0.5, -1.0, 0.0, 1.0])
TAPS = torch.randn(4, sum(WIDTHS), generator=torch.Generator().manual_seed(0))
MAX_DRAFTS = 3


def conv_op(x, cache, batch):
    return OPS.causal_conv(x, TAPS, cache, batch)


def plain_conv(x):
    return F.conv1d(F.pad(x.T, (len(TAPS) - 1, 0)), TAPS.T[:, None], groups=x.shape[1]).T


def delta_op(x, cache, batch):
    return OPS.delta_rule(*x.split(WIDTHS, dim=1), DECAY_RATES, DT_BIAS, cache, batch, key_dim=KEY_DIM)


def plain_delta(x):
    state, outputs = torch.zeros(VALUE_HEADS, KEY_DIM, VALUE_DIM), []
    for row in x:
        q, k, v, a, b = row.split(WIDTHS)
        q, k = (F.normalize(each.view(KEY_HEADS, 1, KEY_DIM), dim=2).repeat_interleave(2, 0) for each in (q, k))
        state = state * torch.exp(-DECAY_RATES * F.softplus(a + DT_BIAS))[:, None, None]
        state = state + k.mT * b.sigmoid()[:, None, None] * (v.view(VALUE_HEADS, 1, VALUE_DIM) - k @ state)
        outputs.append((q @ state).flatten() / KEY_DIM**0.5)
    return torch.stack(outputs)


each_op = pytest.mark.parametrize(
    ("op", "plain", "slot_size"),
    [
        (conv_op, plain_conv, conv_slot_size(sum(WIDTHS), len(TAPS), MAX_DRAFTS)),
        (delta_op, plain_delta, delta_slot_size(VALUE_HEADS, KEY_DIM, VALUE_DIM, MAX_DRAFTS)),
    ],
    ids=["causal_conv", "delta_rule"],
)


def new_cache(num_slots, slot_size):
    cache = OPS.new_slot_cache(num_slots, slot_size, MAX_DRAFTS)
    cache.slots.fill_(torch.nan)
    return cache


@each_op
def test_values_and_gradients_of_a_batch_are_those_of_each_token_in_turn(op, plain, slot_size):
    torch.manual_seed(0)
    x = torch.randn(150 + 2, sum(WIDTHS), requires_grad=True)
    actual = op(x, new_cache(2, slot_size), make_batch([range(150), range(2)], [[0] * 10, [0]]))
    expected = torch.cat([plain(x[:150]), plain(x[150:])])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(out, x, direction)[0] for out in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@each_op
def test_rejected_drafts_leave_no_trace_and_snapshots_resume(op, plain, slot_size):
    torch.manual_seed(0)
    draw = random.Random(0)
    x = torch.randn(80, sum(WIDTHS))
    expected = plain(x)
    cache = new_cache(31, slot_size)
    snapshots = []  # each a slot, the position at which it resumes, and the drafts in it that were accepted
    source, slot, start, num_accepted = NO_SLOT, 0, 0, 0
    for free_slot in range(1, 31):
        if start > 70 or (snapshots and draw.random() < 0.2):
            (source, start, num_accepted), slot = draw.choice(snapshots), free_slot
        elif start and draw.random() < 0.4:
            snapshots.append((source, start, num_accepted))
            slot = free_slot
        num_known, num_drafts = draw.randint(1, 4), draw.randint(0, MAX_DRAFTS)
        num_right = num_known + draw.randint(0, num_drafts)
        rows = torch.randn(num_known + num_drafts, sum(WIDTHS))
        rows[:num_right] = x[start : start + num_right]
        states = StateTable(
            starts=torch.tensor([0, len(rows)]),
            sources=torch.tensor([source]),
            slots=torch.tensor([slot]),
            num_accepted=torch.tensor([num_accepted]),
            num_drafts=torch.tensor([num_drafts]),
        )
        batch = replace(make_batch([range(start, start + len(rows))], [[0] * 6]), states=states)
        actual = op(rows, cache, batch)[:num_right]
        torch.testing.assert_close(actual, expected[start : start + num_right], atol=1e-5, rtol=1e-4)
        source, start, num_accepted = slot, start + num_right, num_right - num_known
