"""A GGUF model's RoPE settings, which are partly metadata and partly tensors, as transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np

from nybble_model.architecture.config import Config
from nybble_model.architecture.rope import DIVIDED
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.container import DOWNLOAD_AGAIN
from nybble_model.storage.gguf.header import GgufModel

DIVISORS = "rope_freqs.weight"
LONGROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
USUAL_THETA = 10_000.0

_MOST_FACTORS = 4096
_YARN_KEYS: dict[str, tuple[str, type]] = {
    "rope.scaling.yarn_beta_fast": ("beta_fast", float),
    "rope.scaling.yarn_beta_slow": ("beta_slow", float),
    "rope.scaling.yarn_truncate": ("truncate", bool),
}


def rope_parameters(model: GgufModel, own: Config, head_dim: int) -> dict[str, Any]:
    """The parameters of the layers without a window. `own` is the metadata under the architecture's name."""
    parameters = _scaling(model, own) | {"rope_theta": own.number("rope.freq_base", USUAL_THETA)}
    if "rope.scaling.original_context_length" in own.fields:
        parameters["original_max_position_embeddings"] = own.size("rope.scaling.original_context_length")
    num_rotated = own.size("rope.dimension_count", head_dim, at_most=head_dim)
    if num_rotated != head_dim:
        share = num_rotated / head_dim
        is_rounded_down = int(head_dim * share) < num_rotated
        parameters["partial_rotary_factor"] = math.nextafter(share, 1) if is_rounded_down else share
    return parameters


def _scaling(model: GgufModel, own: Config) -> dict[str, Any]:
    kind = own.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 0.0)) or 1.0
    if all(name in model.tensors for name in LONGROPE_FACTORS.values()):
        lists = {key: _read_factors(model, name) for key, name in LONGROPE_FACTORS.items()}
        return {"rope_type": "longrope", "attention_factor": own.number("rope.scaling.attn_factor", 1.0), **lists}
    own.require("rope.scaling.attn_factor", 1)
    own.require("rope.scaling.alpha", 0)
    is_scaled = kind != "none" and factor != 1
    if kind == "longrope" or (is_scaled and DIVISORS in model.tensors):
        own.unsupported("rope.scaling.type")
    if DIVISORS in model.tensors:
        return {"rope_type": DIVIDED, "divisors": _read_factors(model, DIVISORS)}
    if not is_scaled:
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}

    own.require("rope.scaling.yarn_ext_factor", 1)
    yarn: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    for key, (name, value_type) in _YARN_KEYS.items():
        if key in own.fields:
            yarn[name] = own.get(key, value_type, None)
    # The converter writes two things under this key: transformers' attention_factor, which is the gain, and vLLM's
    # attn_factor, which turns the usual gain down. llama.cpp ignores both, and transformers the second.
    if own.get("rope.scaling.yarn_attn_factor", float, 1.0) > 1:
        yarn["attention_factor"] = own.number("rope.scaling.yarn_attn_factor")
    if own.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        yarn |= {"mscale": 1.0, "mscale_all_dim": own.number("rope.scaling.yarn_log_multiplier")}
    return yarn


def _read_factors(model: GgufModel, name: str) -> list[float]:
    entry = model.tensors[name]
    if entry.type != "F32" or len(entry.shape) != 1 or entry.shape[0] > _MOST_FACTORS:
        raise NybbleError(f"{entry.path} is damaged: {name} is {entry.type} {list(entry.shape)}.", DOWNLOAD_AGAIN)
    factors = np.frombuffer(model.read_bytes(entry.path, entry.start, 4 * entry.shape[0]), "<f4")
    return [float(str(factor)) for factor in factors]
