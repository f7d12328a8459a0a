"""Notices that a comparison is scored on text on which its rows were calibrated."""

import logging
from collections.abc import Iterator

from nybble.comparison.plan import Pair
from nybble_model.checkpoint import Checkpoint
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.data.corpora import Row
from nybble_quantize.data.windows import calibration_windows
from nybble_quantize.quality.scoring import Windows

log = logging.getLogger(__name__)

_RUN_TOKENS = 16  # two texts seldom share a run this long by chance
_MOST_SHARED = 0.2  # of the scored text's runs; licences and system prompts recur in any corpus


def warn_if_scored_on_calibration(
    pairs: list[Pair], source: Checkpoint, tokenizer: Tokenizer, calibration: list[Row], scored: Windows
) -> None:
    """A method that has seen the scored text loses less on it than it would on any other."""
    recipes = [pair.recipe.resolved(source.spec) for pair in pairs if pair.recipe.reads_text]
    if not recipes:
        return
    recipe = max(recipes, key=lambda recipe: recipe.num_tokens)
    assert recipe.samples and recipe.seq_len
    seen = calibration_windows(calibration, tokenizer, count=recipe.samples, length=recipe.seq_len)
    scored_runs = set(_runs(scored))
    num_shared = len(scored_runs.intersection(_runs(seen)))
    if num_shared > _MOST_SHARED * len(scored_runs):
        log.warning(
            "%.0f%% of the scored text is in the calibration text too, which favours the methods that calibrate. "
            "Give --text and --calibration different texts.",
            100 * num_shared / len(scored_runs),
        )


def _runs(windows: Windows) -> Iterator[int]:
    """The hash of each run of tokens."""
    for window in windows:
        for start in range(len(window) - _RUN_TOKENS + 1):
            yield hash(tuple(window[start : start + _RUN_TOKENS]))
