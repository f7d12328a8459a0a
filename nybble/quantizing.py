"""`quantize`, which makes a checkpoint. It imports torch only when called."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_path, check_positive
from nybble_model.opening import open_model
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.staging import check_output, check_output_file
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


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputConfig:
    """The settings for the output folder."""

    overwrite: bool = setting(
        False, "Replace an earlier nybble checkpoint in the output folder, once the new one is whole."
    )


_METHOD, _BITS, *_REST_OF_RECIPE = settings_of(Recipe)
QUANTIZE_SETTINGS = [
    _METHOD,
    _BITS,
    *settings_of(FitConfig),
    *_REST_OF_RECIPE,
    *settings_of(OutputConfig),
    *settings_of(ComputeConfig, "device", "threads"),
    *settings_of(ModelConfig, "revision"),
]


(_CALIBRATION,) = settings_of(Recipe, "calibration")
# In Python, it also takes the rows themselves, which `read_rows` checks.
_CALIBRATION_KEYWORD = replace(
    _CALIBRATION,
    type=Any | None,
    convert=None,
    help="A file, a folder, a `dataset:` name or a datasets.Dataset; or a list or any iterable of strings, "
    "conversations or token ids. Or `self` or `built-in`. "
    "Default: a built-in corpus, and beyond it the model's own text.",
)


@with_keywords(*(_CALIBRATION_KEYWORD if each == _CALIBRATION else each for each in QUANTIZE_SETTINGS))
def quantize(model: Any, output: str | Path, *, tokenizer: Any = None, progress: bool = True, **settings: Any) -> Path:
    """Write a packed checkpoint to `output`, which must be absent or empty unless `overwrite`, and return its path.

    With `target="gguf"`, an `output` that ends in .gguf is written as that one file.

    model: A folder, a Hub id, or a loaded transformers model, which is left as it is.
    tokenizer: A loaded tokenizer, a folder or a Hub id. A loaded model needs one, and any other has its own replaced.
    """
    output = Path(check_path("output", output)).expanduser()
    calibration = settings["calibration"]
    calibration_name = corpora.calibration_name(calibration)
    recipe = build_config(Recipe, settings, fit=build_config(FitConfig, settings).load, calibration=calibration_name)
    as_gguf_file = output.suffix.lower() == ".gguf"
    if as_gguf_file:
        _check_gguf_output(output, recipe, overwrite=settings["overwrite"])
    else:
        check_output(output, overwrite=settings["overwrite"])

    with reporting("Quantizing", quiet=not progress):
        rows = None
        if calibration is not None:  # a fault in it is reported now, and not after a long download
            with stage("Reading the calibration text"):
                rows = corpora.read_calibration(calibration, recipe.text_column, num_tokens=recipe.num_tokens)
        with open_model(model, tokenizer, revision=settings["revision"]) as source:
            with stage("Importing torch"):
                from nybble.text_writer import open_writer
                from nybble_quantize.job.pipeline import quantize_model
            quantize_model(
                source,
                output,
                recipe,
                rows=rows,
                open_writer=open_writer,
                overwrite=settings["overwrite"],
                as_gguf_file=as_gguf_file,
                threads=settings["threads"],
            )
    return output


def _check_gguf_output(output: Path, recipe: Recipe, *, overwrite: bool) -> None:
    if recipe.target != "gguf":
        raise NybbleError(f"-o names a GGUF file, but --target is {recipe.target}.", "Use --target gguf.")
    if overwrite:
        raise NybbleError("--overwrite replaces only a checkpoint's folder.", "Leave it out, and delete any old file.")
    check_output_file(output)
