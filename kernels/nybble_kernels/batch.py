"""The index tensors that describe one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

KV_BLOCK = 16  # positions in one page of KV memory


class BatchSize(NamedTuple):
    num_tokens: int
    num_seqs: int
    num_logits: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """New tokens of several sequences, laid end to end. Indices are int32, and all is on the back end's device.

    Sequence s owns rows seq_starts[s] to seq_starts[s + 1] (at least one), at consecutive positions.
    Its position p is cached at offset p % KV_BLOCK of block block_tables[s, p // KV_BLOCK].
    """

    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    slots: Tensor  # [num_tokens]; block * KV_BLOCK + offset
    seq_starts: Tensor  # [num_seqs + 1]
    block_tables: Tensor  # [num_seqs, max_blocks]; entries past a sequence's end are stale
    logit_rows: Tensor  # [num_logits]; the rows whose logits are wanted
    hidden: Tensor | None = None  # [num_tokens, hidden_size] activations from the pipeline stage before, if any

    def first(self, size: BatchSize) -> "Batch":
        """Views of the part of these buffers that a step of `size` uses."""
        return Batch(
            token_ids=self.token_ids[: size.num_tokens],
            positions=self.positions[: size.num_tokens],
            slots=self.slots[: size.num_tokens],
            seq_starts=self.seq_starts[: size.num_seqs + 1],
            block_tables=self.block_tables[: size.num_seqs],
            logit_rows=self.logit_rows[: size.num_logits],
            hidden=None if self.hidden is None else self.hidden[: size.num_tokens],
        )


def make_batch(
    spans: Sequence[range],
    tables: Sequence[list[int]],
    token_ids: list[int] | None = None,
    device: torch.device | str = "cpu",
) -> Batch:
    """A batch that computes positions `spans[s]` of sequence s, with logits for all of them."""
    positions = [p for span in spans for p in span]
    slots = [t[p // KV_BLOCK] * KV_BLOCK + p % KV_BLOCK for span, t in zip(spans, tables, strict=True) for p in span]
    width = max(map(len, tables))
    fields = {
        "token_ids": token_ids or [0] * len(positions),
        "positions": positions,
        "slots": slots,
        "seq_starts": [0, *accumulate(map(len, spans))],
        "block_tables": [table + [0] * (width - len(table)) for table in tables],
        "logit_rows": list(range(len(positions))),
    }
    return Batch(**{name: torch.tensor(value, dtype=torch.int32, device=device) for name, value in fields.items()})
