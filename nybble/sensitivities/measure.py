"""`sensitivity`, which measures what quantizing each matrix would cost. It imports torch only when called."""

import os
from dataclasses import dataclass, replace
from typing import Any

from nybble.sensitivities.table import Sensitivities, sensitivity_rows
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError, check_choice, check_path, check_positive
from nybble_model.opening import open_model
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_quantize.allocation.settings import GROUP_SIZES, WHOLE_BITS
from nybble_quantize.data import corpora
from nybble_quantize.job.recipe import TEXT_FORMS, Method, Recipe
from nybble_server.config import ModelConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class SensitivityConfig:
    """The settings that mean something else here than in `quantize`."""

    method: Method = setting("auto", "Whose channel scales, rotation and levels to assume.")
    bits: int = setting(4, "The width to assume.", check=lambda flag, bits: check_choice(flag, bits, WHOLE_BITS))
    group_size: int | None = setting(
        None,
        "Weights that share a scale. Default: as in quantize.",
        check=lambda flag, size: check_choice(flag, size, GROUP_SIZES),
    )
    samples: int | None = setting(None, "Calibration windows. Default: enough for 2,048 tokens.", check=check_positive)

    def __post_init__(self) -> None:
        check_settings(self)


SENSITIVITY_SETTINGS = [
    *settings_of(SensitivityConfig),
    *settings_of(Recipe, "hadamard_size", "seq_len"),
    *(replace(each, help=f"{TEXT_FORMS} Default: a built-in corpus.") for each in settings_of(Recipe, "calibration")),
    *settings_of(Recipe, "text_column"),
    *settings_of(ComputeConfig, "device", "threads"),
    *settings_of(ModelConfig, "revision"),
]


@with_keywords(*(each for each in SENSITIVITY_SETTINGS if each.name != "calibration"))
def sensitivity(
    model: Any,
    *,
    tokenizer: Any = None,
    calibration: corpora.Text | None = None,
    progress: bool = True,
    **settings: Any,
) -> Sensitivities:
    """Measure the KL divergence that each matrix would add if it alone were quantized. Nothing is written.

    model, tokenizer, calibration: As for `quantize`.
    """
    if isinstance(calibration, str | os.PathLike):
        check_path("calibration", calibration)
    text_name = corpora.calibration_name(calibration)
    if text_name == corpora.SELF:
        cause = "Only quantize and compare have the model write calibration text."
        raise NybbleError(cause, "Leave out --calibration, or give it a text.")
    recipe = build_config(Recipe, settings, allocation="measured", calibration=text_name or corpora.BUILT_IN)

    with reporting("Measuring sensitivities", quiet=not progress):
        with stage("Reading the calibration text"):
            rows = corpora.read_calibration(calibration, recipe.text_column, num_tokens=recipe.num_tokens)
        with open_model(model, tokenizer, revision=settings["revision"]) as source:
            with stage("Importing torch"):
                from nybble_quantize.job.sensitivity import survey_model
            survey = survey_model(source, recipe, rows, threads=settings["threads"])
    conditions = {
        "model": source.name,
        "method": recipe.method,
        "bits": recipe.bits,
        "group_size": survey.group_size,
        "text": recipe.text_name,
        "num_tokens": survey.num_tokens,
    }
    return Sensitivities(sensitivity_rows(survey.layout, survey.kl), conditions)
