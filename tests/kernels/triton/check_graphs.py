"""Buckets and padding. Without a GPU, calling the step again stands in for its graph. Run by test_kernels.py."""

import pytest
import torch

from nybble_kernels.batch import Batch, BatchSize, PageTable
from nybble_kernels.triton import graphs
from nybble_kernels.triton.backend import TritonBackend
from nybble_kernels.triton.graphs import CapturedSteps, buckets
from tests.builders import make_batch, randn, random_affine, shuffled_tables

WIDTH, MAX_SEQS, MAX_TOKENS = 16, 6, 24


def new_buffers(device, *, hidden=False, max_logits=MAX_SEQS):
    def wild(*shape):
        return torch.full(shape, 2**30, dtype=torch.int32, device=device)  # following it would crash

    return Batch(
        token_ids=wild(MAX_TOKENS),
        positions=wild(MAX_TOKENS),
        seq_starts=wild(MAX_SEQS + 1),
        page_tables=tuple(PageTable(slots=wild(MAX_TOKENS), block_tables=wild(MAX_SEQS, 2)) for _ in range(2)),
        logit_rows=wild(max_logits),
        hidden=torch.full((MAX_TOKENS, WIDTH), torch.nan, dtype=torch.float16, device=device) if hidden else None,
    )


def write(buffers, spans):
    tables, _ = shuffled_tables([32] * MAX_SEQS)
    batch = make_batch(spans, tables[: len(spans)], [p for span in spans for p in span])
    size = batch.size._replace(num_logits=len(spans))
    used = buffers.first(size)
    for name in ("token_ids", "positions", "seq_starts"):
        getattr(used, name).copy_(getattr(batch, name))
    used.logit_rows.copy_(batch.seq_starts[1:] - 1)
    for table in used.page_tables:
        table.slots.copy_(batch.page_tables[0].slots)
        table.block_tables.copy_(batch.page_tables[0].block_tables)
    if used.hidden is not None:
        used.hidden.copy_(randn(size.num_tokens, WIDTH))
    return size


@pytest.mark.parametrize("stage", ["whole", "middle"])
def test_padded_steps_match_eager_ones_and_touch_no_other_slot(device, stage):
    ops = TritonBackend(device, dtype=torch.float16)
    table = ops.load(random_affine(32, WIDTH, 4, 32))
    captured, eager = (ops.new_kv_cache(2 * MAX_SEQS, 1, WIDTH) for _ in range(2))

    def forward(batch, cache=captured):
        x = ops.embed(batch.token_ids, table) if batch.hidden is None else batch.hidden
        x = ops.attention(x, x, x, cache, batch, group=1, scale=0.25, window=None)
        return x if stage == "middle" else ops.linear(ops.logit_rows(x, batch), table, float32=True)

    buffers = new_buffers(device, hidden=stage == "middle")
    run = ops.capture(forward, buffers)
    for pages in (captured.keys, captured.values, eager.keys, eager.values):
        pages.copy_(randn(*pages.shape))
    decoding = [[range(3 * s + n, 3 * s + n + 1) for s in range(n)] for n in (3, 6, 1, 5)]
    prompts = [[range(2, 9), range(4, 5)], [range(3)], [range(1, 5)] + [range(s, s + 3) for s in range(5)]]
    for spans in (decoding[0], prompts[0], decoding[1], *prompts[1:], *decoding[2:]):
        size = write(buffers, spans)
        assert torch.equal(forward(buffers.first(size), eager), run(size))
        assert torch.equal(captured.keys, eager.keys) and torch.equal(captured.values, eager.values)


def test_a_step_replays_the_smallest_graph_that_holds_it(device, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_PROMPT_TOKENS", 16)
    monkeypatch.setattr(graphs, "_FEW_LOGITS", 2)
    ran = []

    def record(work):
        work()
        size = ran[-1]
        return lambda: ran.append(("graph", *size))

    def forward(batch):
        ran.append(batch.size)
        return batch.logit_rows[:, None]

    run = CapturedSteps(forward, new_buffers(device, max_logits=5), record)
    expected = {
        (3, 3, 3): ("graph", 4, 4, 4),
        (3, 3, 2): ("graph", 4, 4, 4),
        (1, 1, 0): ("graph", 1, 1, 1),
        (5, 5, 5): ("graph", 5, 5, 5),
        (6, 6, 5): (6, 6, 5),
        (4, 2, 2): ("graph", 4, 3, 2),
        (4, 2, 3): ("graph", 4, 3, 4),
        (9, 1, 1): ("graph", 16, 6, 2),
        (17, 1, 1): (17, 1, 1),
    }
    for size, launch in expected.items():
        assert len(run(BatchSize(*size))) == size[2] and ran[-1] == launch


@pytest.mark.parametrize("max_size", [1, 2, 3, 16, 100, 256, 1000])
def test_buckets_rise_to_the_largest_batch(max_size):
    sizes = buckets(max_size)
    assert sizes == sorted(set(sizes)) and sizes[0] == 1 and sizes[-1] == max_size and len(sizes) < 32
