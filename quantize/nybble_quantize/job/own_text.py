"""Has a model write its own calibration text.

The engine does the writing, on a quick quantized copy. The quantizer may not import the engine, so its caller passes
an `OpenWriter`. Every prompt has a seed of its own and the answers are taken in the prompts' order, so the text does
not depend on how they were batched, or on where a run was interrupted.
"""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from nybble_kernels.packing import ceil_div
from nybble_model.errors import NybbleError
from nybble_model.opening import Content
from nybble_model.progress import say, stage
from nybble_model.storage.file_errors import writing
from nybble_model.storage.folder import ModelFolder
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.degeneration import before_degeneration
from nybble_quantize.data.prompts import Prompts
from nybble_quantize.job.journal import Journal, OwnText
from nybble_quantize.job.writer_plan import WITHOUT_WRITING, WriterPlan

_MAX_ANSWER_TOKENS = 384
_MIN_ANSWER_TOKENS = 16  # a short tool call has about as many
_MAX_ROUND_PROMPTS = 128  # the text is saved after each round
_TRIAL_PROMPTS = 32  # after which the share of usable answers is judged
_MIN_USABLE_SHARE = 0.25


class Writer(Protocol):
    """A model that is loaded in the engine."""

    def write(
        self, prompts: dict[int, list[int]], max_tokens: int, on_tokens: Callable[[int], None]
    ) -> list[list[int]]:
        """Sample an answer to each prompt, whose key is its seed. `on_tokens` is given the count of any new tokens."""


# Makes the plan's copy of a source in an empty folder, and loads it for as long as the block lasts.
OpenWriter = Callable[[ModelFolder, Content, WriterPlan, Path], AbstractContextManager[Writer]]


def write_own_text(
    open_writer: Callable[[Path], AbstractContextManager[Writer]],
    tokenizer: Tokenizer,
    journal: Journal,
    folder: Path,
    *,
    num_tokens: int,
    context: int,
) -> list[tuple[int, ...]]:
    """Documents with at least that many tokens in all, none of which was written in a longer `context`.

    They are kept in the journal, which is saved in `folder`. Only what it lacks is written.
    """
    text = journal.own_text
    if _count_tokens(text) >= num_tokens:
        return text.documents
    say(f"The model writes {num_tokens} tokens of calibration text, on a quick copy of itself.")
    prompts = Prompts(tokenizer)
    separator = tokenizer.encode("\n\n", add_special_tokens=False)
    with writing(folder):
        scratch = tempfile.TemporaryDirectory(dir=folder)
    with scratch as scratch_folder, open_writer(Path(scratch_folder)) as writer:
        while _count_tokens(text) < num_tokens:
            _write_round(writer, prompts, separator, text, num_tokens=num_tokens, context=context)
            if text.num_prompts >= _TRIAL_PROMPTS:  # a model that fails the trial leaves no unfinished run behind
                journal.save(folder)
    journal.save(folder)
    return text.documents


def _write_round(
    writer: Writer, prompts: Prompts, separator: list[int], text: OwnText, *, num_tokens: int, context: int
) -> None:
    """Add the usable answers to the next prompts to `text`, until it has `num_tokens`."""
    num_missing = num_tokens - _count_tokens(text)
    max_tokens = min(_MAX_ANSWER_TOKENS, context // 2)
    usual_tokens = _count_tokens(text) // text.num_prompts if text.documents else max_tokens
    num_prompts = min(_MAX_ROUND_PROMPTS, ceil_div(num_missing, max(1, usual_tokens)))
    indices = range(text.num_prompts, text.num_prompts + num_prompts)
    batch = {index: prompts.encode(index)[-(context - max_tokens) :] for index in indices}

    with stage("Writing calibration text", num_tokens) as progress:
        progress.advance(num_tokens - num_missing, is_typical=False)
        # Tokens are counted before it is known whether they are usable, so the last one waits for the round's end.
        answers = writer.write(
            batch, max_tokens, lambda count: progress.advance(min(count, num_tokens - 1 - progress.status.done))
        )

    for prompt, answer in zip(batch.values(), answers, strict=True):
        usable = before_degeneration(answer)
        document = (*prompt, *usable, *separator)
        text.num_prompts += 1
        if len(usable) >= _MIN_ANSWER_TOKENS and document not in text.documents:
            text.documents.append(document)
        if _count_tokens(text) >= num_tokens:
            return
        if text.num_prompts >= _TRIAL_PROMPTS and len(text.documents) < _MIN_USABLE_SHARE * text.num_prompts:
            num_unusable = text.num_prompts - len(text.documents)
            cause = f"The model cannot write calibration text: {num_unusable} of {text.num_prompts} answers were empty"
            raise NybbleError(f"{cause} or repeated themselves.", WITHOUT_WRITING)


def _count_tokens(text: OwnText) -> int:
    """Without each document's first, which is dropped if it is a BOS."""
    return sum(len(document) - 1 for document in text.documents)
