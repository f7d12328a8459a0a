"""Applies penalties, biases and grammars' masks to all rows of a step at once.

On a GPU each torch call is a launch and each tensor from the host an upload, so their number is fixed.
"""

import math

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble_server.engine.penalties import ENTRY
from nybble_server.engine.plan import Work


class LogitEdits:
    """Collects what is to be done to the rows of one step's logits."""

    def __init__(self) -> None:
        # Each is by row.
        self._penalties: dict[int, bytes] = {}
        self._bans: dict[int, bytes] = {}
        self._allowed: dict[int, npt.NDArray[np.uint8]] = {}

    def add(self, row: int, work: Work, num_drafted: int, position: int, vocab_size: int) -> None:
        """Note the edits of the row that follows `num_drafted` of the work's draft tokens."""
        if work.penalties and work.penalties[num_drafted]:
            self._penalties[row] = work.penalties[num_drafted]
        must_go_on = bool(work.early_bans) and position - work.num_prompt_tokens < work.params.min_tokens
        if work.masks:
            mask = np.frombuffer(work.masks[num_drafted], np.uint8)
            allowed = np.unpackbits(mask, count=vocab_size, bitorder="little")
            self._allowed[row] = allowed
            stop_token_ids = np.frombuffer(work.early_bans, ENTRY)["token"]
            if must_go_on and allowed.sum() <= allowed[stop_token_ids].sum():
                must_go_on = False  # where a grammar leaves nothing but stop tokens, it wins over min_tokens
        if must_go_on:
            self._bans[row] = work.early_bans

    def apply(self, logits: Tensor) -> None:
        """Change `logits`, which is [num_rows, vocab] fp32, in place."""
        if self._penalties:
            _apply_tables(logits, self._penalties)
        if self._bans:
            _apply_tables(logits, self._bans)
        if self._allowed:
            _apply_masks(logits, self._allowed)


def _apply_tables(logits: Tensor, tables: dict[int, bytes]) -> None:
    entries = np.frombuffer(bytearray().join(tables.values()), ENTRY)
    sizes = [len(table) // ENTRY.itemsize for table in tables.values()]
    entries["count"] = np.repeat(list(tables), sizes)  # the row takes the place of the count, for a single upload
    words = torch.from_numpy(entries.view(np.int32).reshape(-1, 4)).to(logits.device)  # [num_entries, 4]
    tokens, rows = words[:, :2].long().unbind(1)
    factors, shifts = words.view(torch.float32)[:, 2:].unbind(1)
    values = logits[rows, tokens]
    logits[rows, tokens] = torch.where(values > 0, values / factors, values * factors) + shifts


def _apply_masks(logits: Tensor, allowed: dict[int, npt.NDArray[np.uint8]]) -> None:
    is_forbidden = torch.from_numpy(np.stack(list(allowed.values())) == 0).to(logits.device)
    if len(allowed) == len(logits):
        logits.masked_fill_(is_forbidden, -math.inf)
    else:
        rows = torch.tensor(list(allowed), device=logits.device)
        logits[rows] = logits[rows].masked_fill_(is_forbidden, -math.inf)
