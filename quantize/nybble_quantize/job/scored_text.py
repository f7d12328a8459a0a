"""The text on which models are scored. It imports no torch, so a fault in the text is reported at once."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data import corpora
from nybble_quantize.data.windows import check_tokens, first_windows

if TYPE_CHECKING:
    from nybble_quantize.job.scored_models import ScoredModel

_USUAL_WINDOW = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoredText:
    """A text, and how much of it to score."""

    rows: list[corpora.Row]
    name: str
    num_windows: int | None  # None: all
    seq_len: int | None

    @staticmethod
    def read(
        source: corpora.Text | None, column: str | None, *, num_windows: int | None, seq_len: int | None
    ) -> "ScoredText":
        """Read as much of a source as those windows need. Without one, it is the built-in held-out text."""
        if source is None:
            rows = corpora.read_rows(corpora.HELD_OUT)
            name = corpora.HELD_OUT_NAME
        else:
            num_tokens = None if num_windows is None else num_windows * (seq_len or _USUAL_WINDOW)
            rows = corpora.read_rows(source, column, argument="text", num_tokens=num_tokens)
            name = corpora.short_name(source)
        return ScoredText(rows=rows, name=name, num_windows=num_windows, seq_len=seq_len)

    def windows(self, tokenizer: Tokenizer, models: Sequence["ScoredModel"]) -> list[list[int]]:
        """The windows from its start, which all those models can take. Only the last may be shorter."""
        context = min((model.context for model in models if model.context), default=sys.maxsize)
        if self.seq_len is not None and not 2 <= self.seq_len <= context:
            raise NybbleError(f"--seq-len cannot be {self.seq_len}.", f"Use 2 to {context}, the model's context.")
        length = self.seq_len or min(_USUAL_WINDOW, context)
        with stage("Tokenizing the text"):
            windows = first_windows(self.rows, tokenizer, count=self.num_windows or sys.maxsize, length=length)
        check_tokens(windows, models[0])
        windows = [window for window in windows if len(window) > 1]
        if not windows:
            raise NybbleError(f"{self.name} has only one token, so there is nothing to predict.", "Give a longer text.")
        return windows
