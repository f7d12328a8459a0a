"""`evaluate`, which measures what a checkpoint has lost. It imports torch only when called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble_model.compute import ComputeConfig
from nybble_model.errors import check_path, check_positive
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.hub import resolve_model
from nybble_quantize.data import corpora
from nybble_quantize.job.recipe import Recipe
from nybble_server.config import ModelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class EvaluateConfig:
    """The settings of `evaluate` that `quantize` does not have."""

    against: str | None = setting(None, "The original. Default: a nybble checkpoint's source.", convert=str)
    windows: int = setting(16, "How many to score, from the start of the text.", check=check_positive)

    def __post_init__(self) -> None:
        check_settings(self)


EVALUATE_SETTINGS = [
    *settings_of(EvaluateConfig),
    *settings_of(Recipe, "seq_len"),
    *settings_of(ComputeConfig, "device"),
    *settings_of(ModelConfig, "revision", "hf_overrides"),
]


@with_keywords(*EVALUATE_SETTINGS)
def evaluate(
    model: str | Path, text: str | Path | None = None, *, progress: bool = True, **settings: Any
) -> dict[str, Any]:
    """Measure KL divergence, top-1 agreement and perplexity on the start of `text`, or of the built-in held-out text.

    With no original, given or found, only the perplexity is known and the other figures are None.
    """
    config = build_config(EvaluateConfig, settings)
    rows = corpora.read_rows(corpora.HELD_OUT if text is None else check_path("--text", text))
    text_name = corpora.HELD_OUT_NAME if text is None else corpora.short_name(str(text))
    overrides = settings["hf_overrides"]
    candidate = resolve_model(model, settings["revision"], overrides=overrides)
    original = None if config.against is None else resolve_model(config.against, overrides=overrides).path
    from nybble_quantize.job.evaluation import evaluate_model

    return evaluate_model(
        candidate.path,
        original,
        rows,
        text_name,
        overrides=overrides,
        count=config.windows,
        length=settings["seq_len"],
        device=settings["device"],
        quiet=not progress,
    )
