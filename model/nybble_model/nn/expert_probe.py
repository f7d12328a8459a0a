"""Runs every expert of a layer on a fixed input, so that a server can compare each with the quantizer's record.

A probe's text reaches only the experts that its tokens choose, and one wrong expert hardly moves its scores.
docs/format.md specifies the inputs and the signatures.
"""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.batch import make_batch
from nybble_model.architecture.experts import ExpertsSpec
from nybble_model.nn.context import StepContext
from nybble_model.nn.layer import DecoderLayer, Sublayer
from nybble_model.nn.rounding import NONE_SPARED, Rounding

SIGNATURE_LENGTH = 8  # a wrong expert's has to come close to the right one in all of them to pass
_STORED_TYPE = torch.bfloat16


def expert_sublayers(layer: DecoderLayer) -> list[tuple[ExpertsSpec, Sublayer]]:
    """The layer's mixtures of experts."""
    return [(each.spec.mixer, each) for each in layer.sublayers if isinstance(each.spec.mixer, ExpertsSpec)]


def expert_outputs(ops: Backend[Any], sublayer: Sublayer, rounding: Rounding = NONE_SPARED) -> Tensor:
    """[E, hidden_size] fp32 on the host: each expert's output for an input of its own. Tensor ranks all call this.

    Token e gives expert e all of its weight. Its other choices are the next experts, with no weight.
    """
    site = sublayer.spec.sites[-1]
    assert site.top_k is not None
    num_experts, choices = site.num_experts, torch.arange(site.top_k)
    experts = (torch.arange(num_experts)[:, None] + choices) % num_experts
    weights = (choices == 0).expand_as(experts)
    routes = torch.cat([experts.float(), weights.float()], dim=1).to(ops.device)

    x = _signs(b"inputs", num_experts, sublayer.spec.sites[0].num_inputs).to(ops.device, ops.dtype)
    batch = make_batch([range(1)] * num_experts, [[0]] * num_experts, device=ops.device)
    context = StepContext(batch, caches={}, rounding=rounding, routes=routes)
    return sublayer.mixer_output(sublayer.mix(x, context), context).float().cpu()


def signatures_of(outputs: Tensor) -> Tensor:
    """[E, SIGNATURE_LENGTH]: random projections of experts' outputs, each about as large as the output's RMS."""
    hidden_size = outputs.shape[1]
    return outputs @ _signs(b"projections", SIGNATURE_LENGTH, hidden_size).T / math.sqrt(hidden_size)


def record_experts(ops: Backend[Any], layer: DecoderLayer) -> dict[str, bytes]:
    """The layer's entries in `Probe.experts`."""
    records = {}
    for spec, sublayer in expert_sublayers(layer):
        signatures = signatures_of(expert_outputs(ops, sublayer))
        records[spec.name] = signatures.to(_STORED_TYPE).view(torch.uint8).numpy().tobytes()
    return records


def read_signatures(record: bytes, num_experts: int) -> Tensor | None:
    """The signatures in an entry of `Probe.experts`, or None if it does not hold that many."""
    if len(record) != num_experts * SIGNATURE_LENGTH * _STORED_TYPE.itemsize:
        return None
    return torch.frombuffer(bytearray(record), dtype=_STORED_TYPE).view(num_experts, -1).float()


def _signs(seed: bytes, num_rows: int, num_columns: int) -> Tensor:
    """A matrix of +-1. It comes from a hash, since torch's generators may change between its versions."""
    stream = bytearray(hashlib.shake_128(seed).digest(num_rows * num_columns))
    is_odd = torch.frombuffer(stream, dtype=torch.uint8).view(num_rows, num_columns) % 2
    return 1 - 2 * is_odd.float()
