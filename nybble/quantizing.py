"""`quantize`, which makes a checkpoint. It imports torch only when called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_path, check_positive
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.hub import resolve_model
from nybble_quantize.allocation.settings import Fit
from nybble_quantize.data import corpora
from nybble_quantize.job.recipe import Recipe
from nybble_server.config import ModelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class FitConfig:
    """The settings that size a checkpoint by the memory that will serve it."""

    fit: str | None = setting(None, "In place of --bits: the memory to serve in, as 24GB or 4x24GB.")
    max_model_len: int | None = setting(None, "For --fit: the context. Default: the model's own.", check=check_positive)
    max_num_seqs: int | None = setting(None, "For --fit: full contexts held at once. Default: 1.", check=check_positive)

    def __post_init__(self) -> None:
        check_settings(self)
        if self.fit is None and (self.max_model_len is not None or self.max_num_seqs is not None):
            cause = "--max-model-len and --max-num-seqs describe the load for --fit."
            raise NybbleError(cause, "Add it, or drop them.")

    @property
    def load(self) -> Fit | None:
        """The load that the checkpoint must fit, if there is one."""
        if self.fit is None:
            return None
        return Fit(devices=self.fit, max_model_len=self.max_model_len, max_num_seqs=self.max_num_seqs or 1)


_DEVICE_AND_REVISION = [*settings_of(ComputeConfig, "device"), *settings_of(ModelConfig, "revision")]
_METHOD, _BITS, *_REST_OF_RECIPE = settings_of(Recipe)
QUANTIZE_SETTINGS = [_METHOD, _BITS, *settings_of(FitConfig), *_REST_OF_RECIPE, *_DEVICE_AND_REVISION]


@with_keywords(*QUANTIZE_SETTINGS)
def quantize(model: str | Path, output: str | Path, *, progress: bool = True, **settings: Any) -> Path:
    """Write a packed checkpoint to `output`, which must be absent or empty, and return its path."""
    recipe = build_config(Recipe, settings, fit=build_config(FitConfig, settings).load)
    output = Path(check_path("output", output)).expanduser()
    rows = None
    if recipe.calibration is not None:
        rows = corpora.read_rows(recipe.calibration)  # a fault in it is reported now, and not after a long download
    source = resolve_model(model, settings["revision"])
    from nybble_quantize.job.pipeline import quantize_model

    quantize_model(source, output, recipe, rows=rows, quiet=not progress)
    return output
