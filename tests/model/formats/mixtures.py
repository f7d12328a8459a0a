"""Tiny mixtures whose experts are packed as other tools publish them, each beside its dense twin."""

import re
import shutil

from safetensors.torch import load_file

from tests.model.formats import samples as s
from tests.models import edit_json, save_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_local_experts": 4}
QWEN = SIZES | {"moe_intermediate_size": 96, "mlp_only_layers": [], "head_dim": 16}
EXPERTS = "model.layers.0.mlp.experts"


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def save_mixture(folder, family="qwen3_moe", **settings):
    return save_model(folder, family, **(QWEN if family == "qwen3_moe" else SIZES) | settings)


def changed_copy(source, folder, changes, settings=...):
    """A copy with some tensors replaced, or removed by None, and with those quantization settings."""
    shutil.copytree(source, folder)
    s.edit_tensors(folder, lambda _: changes)
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def write_twins(source, folder, settings, make, special=None):
    """The packed model and the dense one with its weights. Names and shapes are those that transformers saved.

    `make(n, k)` packs the attention and the experts. In modules that match a pattern of `special`, that entry does;
    None leaves them dense.
    """
    packed, dense = {}, {}
    for name, tensor in tensors_of(source).items():
        if not re.search(r"(_proj|\.w[123])\.weight$", name):
            continue
        module = name.removesuffix(".weight")
        own = next((own for pattern, own in (special or {}).items() if re.search(pattern, module)), make)
        if own is not None:
            fields, dense[name] = own(*tensor.shape)
            packed |= {name: None} | {f"{module}.{field}": value for field, value in fields.items()}
    return changed_copy(source, folder / "packed", packed, settings), changed_copy(source, folder / "dense", dense)


def write_gpt_oss(folder):
    """gpt-oss with random MXFP4 experts, under the names and the settings of the published models."""
    source = save_mixture(folder / "source", "gpt_oss")
    changes = {}
    for name, (n, k) in {"gate_up_proj": (192, 64), "down_proj": (64, 96)}.items():
        fields, _ = s.mxfp4(4 * n, k)
        changes[f"{EXPERTS}.{name}"] = None
        changes[f"{EXPERTS}.{name}_blocks"] = fields["weight_packed"].view(4, n, -1, 16)
        changes[f"{EXPERTS}.{name}_scales"] = fields["weight_scale"].view(4, n, -1)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return changed_copy(
        source, folder / "packed", changes, {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    )
