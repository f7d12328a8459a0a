"""Proves at start-up that each expert computes what it did in the quantizer, whichever of them a text would choose."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.experts import ExpertsSpec
from nybble_model.errors import NybbleError
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.expert_probe import expert_outputs, expert_sublayers, read_signatures, signatures_of
from nybble_model.nn.layer import Sublayer
from nybble_model.nn.rounding import Rounding
from nybble_model.storage.folder import MANIFEST
from nybble_model.storage.manifest import Probe

log = logging.getLogger(__name__)

# Errors as a share of an expert's output. Rounding to 8 or 16 bits makes about 0.01, and other weights 1.4.
_TOLERANCE = 0.1
# Outliers can make 8-bit activations cost this much. The experts must then meet the tolerance without them.
_ROUNDED_TOLERANCE = 0.4
# An expert with a smaller output than this share of its layer's median is held to that size, as it may underflow.
_SMALLEST_OUTPUT = 0.01


def check_experts(ops: Backend[Any], decoder: Decoder, probe: Probe) -> None:
    """Raise NybbleError unless every expert of the decoder's layers matches its signature in the probe.

    The tensor ranks of a stage call this together, and reach one verdict.
    """
    errors = []
    for layer in decoder.layers:
        for spec, sublayer in expert_sublayers(layer):
            errors += _check_sublayer(ops, spec, sublayer, probe).tolist()
    if errors:
        log.info("All %d experts match the probe, within %.3f (limit %s).", len(errors), max(errors), _TOLERANCE)


def _check_sublayer(ops: Backend[Any], spec: ExpertsSpec, sublayer: Sublayer, probe: Probe) -> Tensor:
    """The error of each of its experts."""
    recorded = read_signatures(probe.experts.get(spec.name, b""), spec.router.num_experts)
    if recorded is None:
        raise NybbleError(
            f"The probe in {MANIFEST} lacks the signatures of {spec.name}.", "Copy or quantize the model again."
        )
    errors = _errors(expert_outputs(ops, sublayer), recorded)
    if ops.int8_activations and _TOLERANCE < errors.max() <= _ROUNDED_TOLERANCE:
        all_spared = Rounding(frozenset(module for site in spec.sites for module in site.modules))
        errors = _errors(expert_outputs(ops, sublayer, all_spared), recorded)

    worst = int(errors.argmax())
    if errors[worst] > _TOLERANCE:
        num_others = int((errors > _TOLERANCE).sum()) - 1
        others = f", and {num_others} more of that layer differ too" if num_others else ""
        raise NybbleError(
            f"The checkpoint's probe failed: the output of expert {worst} of {spec.name} differs from the "
            f"quantizer's by {errors[worst]:.0%}{others}. At most {_TOLERANCE:.0%} is rounding. A weight or a kernel "
            "is wrong, or the precision is too low for this model.",
            "Try --backend reference to tell which. --no-verify skips this check.",
        )
    return errors


def _errors(outputs: Tensor, recorded: Tensor) -> Tensor:
    """[E]: how far each expert's signature is from its record, as a share of its output's RMS."""
    sizes = _rms(outputs)
    smallest = _SMALLEST_OUTPUT * _rms(recorded).median().item() + torch.finfo(torch.float32).tiny
    errors = _rms(signatures_of(outputs) - recorded) / sizes.clamp_min(smallest)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf)


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(1).sqrt()
