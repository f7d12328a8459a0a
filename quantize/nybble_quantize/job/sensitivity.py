"""Measures each matrix's sensitivity as `quantize` does, and stops there."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nybble_model.architecture.layout import Layout
from nybble_model.backends import pick_device
from nybble_model.checkpoint import Checkpoint
from nybble_model.opening import content_of, source_of
from nybble_model.progress import stage
from nybble_model.storage.folder import ModelFolder
from nybble_model.text.tokenizer import Tokenizer
from nybble_quantize.allocation.schemes import SchemeOptions, matrix_kinds
from nybble_quantize.allocation.sensitivity import measured_sensitivities, survey_windows
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.gradients import measure_curvatures
from nybble_quantize.data.corpora import Row
from nybble_quantize.data.windows import calibration_windows, check_tokens
from nybble_quantize.job.layer_quantizer import Texts
from nybble_quantize.job.memory import check_memory
from nybble_quantize.job.preflight import check_weights
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.job.resources import computing
from nybble_quantize.job.source import as_unquantized, rounding_notes

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Survey:
    """What was measured."""

    layout: Layout
    kl: dict[str, float]  # in nats for each token, by module, in the order in which they run
    group_size: int
    num_tokens: int


def survey_model(source: ModelFolder, recipe: Recipe, rows: list[Row], *, threads: int | None) -> Survey:
    """The KL divergence that each matrix would add at the recipe's whole `bits`. Its allocation must be `measured`.

    Without `samples`, the windows are those on which `quantize` would measure.
    """
    with computing(threads, "Free some, or use fewer --samples or --seq-len."):
        content = content_of(source)
        checkpoint = as_unquantized(Checkpoint(source_of(source)), source.name, "Measure the unquantized model.")
        for note in rounding_notes(checkpoint.source.quantization):
            log.warning(note)
        spec = checkpoint.spec
        resolved = recipe.resolved(spec)
        assert resolved.bits and resolved.samples and resolved.seq_len
        options = SchemeOptions(resolved, spec.hidden_size, [site.num_inputs for site in spec.sites()])
        scheme = options.plain(int(resolved.bits))

        with stage("Tokenizing the text"):
            windows = calibration_windows(rows, Tokenizer(source.path), count=resolved.samples, length=resolved.seq_len)
        check_tokens(windows, spec)
        if recipe.samples is None:
            windows = survey_windows(windows)
        ops = ExactBackend(pick_device(recipe.device))
        # It holds no Hessians, so it needs what a method without them does.
        like_this = Recipe(method="rtn", allocation="measured")
        check_memory(checkpoint, like_this, Texts(held_out=[], calibration=windows), ops.device)
        check_weights(checkpoint)

        with tempfile.TemporaryDirectory() as scratch, stage("Measuring sensitivities", 2 * spec.num_layers) as steps:
            curvatures = measure_curvatures(checkpoint, windows, ops, Path(scratch), steps.advance)
            measured, _ = measured_sensitivities(checkpoint, curvatures, scheme, resolved.steps)
        content.check_unchanged()
    return Survey(
        layout=checkpoint.layout,
        kl={module: measured[module] for module in matrix_kinds(checkpoint.layout) if module in measured},
        group_size=scheme.group_size,
        num_tokens=sum(map(len, windows)),
    )
