"""What `inspect` reports."""

import math
from typing import Any

import msgspec

from nybble_model.checkpoint import Checkpoint
from nybble_model.devices import pick_dtype
from nybble_model.folder import ModelFolder
from nybble_model.memory import kv_bytes_per_token
from nybble_model.sharding import Shard


def summarize(folder: ModelFolder) -> dict[str, Any]:
    checkpoint = Checkpoint(folder.path)
    spec = checkpoint.spec
    kv_dtype = pick_dtype("auto", checkpoint, sixteen_bit=False)
    recorded = msgspec.to_builtins(checkpoint.manifest) or {}
    errors = recorded.get("cost", {}).pop("errors", {})
    layers = {
        name: {
            **recorded.get("layers", {}).get(name, {"type": "dense"}),
            "shape": list(matrix.shape),
            "bits_per_weight": 8 * matrix.nbytes / math.prod(matrix.shape),
            "error": errors.get(name),
        }
        for name, matrix in checkpoint.matrices.items()
    }
    return {
        "model": folder.name,
        "format": checkpoint.format,
        "model_type": checkpoint.config["model_type"],
        "num_layers": spec.num_layers,
        "num_parameters": checkpoint.num_parameters,
        "max_model_len": spec.max_position_embeddings,
        "bits_per_weight": 8 * checkpoint.nbytes / checkpoint.num_parameters,
        "memory": {
            "weights_bytes": checkpoint.nbytes,
            "kv_bytes_per_token": kv_bytes_per_token(spec, Shard.whole(spec), kv_dtype.itemsize),
        },
        **dict.fromkeys(("format_version", "source", "recipe", "cost", "evidence")),
        **recorded,
        "layers": layers,
    }
