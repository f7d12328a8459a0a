"""Models with random packed weights, which need no download. Speed does not depend on the values."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.doctor.inputs import random_transform, random_weight
from nybble_kernels.doctor.shapes import Mix, ModelShape
from nybble_kernels.transform import InputTransform
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import DenseWeight, Weight
from nybble_model.architecture.families import read_layout
from nybble_model.formats.in_memory import InMemoryWeight

_ROLES = {
    "q_proj": "query",
    "k_proj": "key_value",
    "v_proj": "key_value",
    "o_proj": "output",
    "gate_proj": "gate_up",
    "up_proj": "gate_up",
    "down_proj": "down",
    "in_proj_qkv": "query",
    "in_proj_z": "query",
    "out_proj": "output",
}


def llama_config(shape: ModelShape, max_model_len: int, dtype_name: str = "float16") -> dict[str, Any]:
    """The config.json of a Llama of that shape."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **shape._asdict(),
        "max_position_embeddings": max_model_len,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "dtype": dtype_name,
    }


def qwen3_moe_config(num_layers: int, num_experts: int = 128, dtype_name: str = "float16") -> dict[str, Any]:
    """The config.json of Qwen3-30B-A3B, which has 48 layers of 128 experts, with other numbers of them."""
    return {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_hidden_layers": num_layers,
        "num_experts": num_experts,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "dtype": dtype_name,
    }


def qwen3_5_config(num_layers: int, dtype_name: str = "float16") -> dict[str, Any]:
    """The config.json of Qwen3.5-4B's text decoder, which has 32 layers, with another number of them."""
    return {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "num_hidden_layers": num_layers,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "tie_word_embeddings": True,
        "dtype": dtype_name,
    }


def few_layers(config: dict[str, Any], mix: Mix) -> dict[str, Any]:
    """A model with just enough layers to launch every kernel that the whole one does."""
    return config | {"num_hidden_layers": min(config["num_hidden_layers"], max(2, len(mix.layers)))}


@dataclass(frozen=True, slots=True)
class _Ones:
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        return torch.ones(self.shape)


class RandomModel:
    """Random `ModelWeights` on a device. Layers share their matrices, of which a back end makes copies of its own."""

    def __init__(self, config: dict[str, Any], mix: Mix, device: torch.device) -> None:
        self.layout = layout = read_layout(config)
        self._mix, self._device = mix, device
        self._weights: dict[tuple[str, WeightFormat], Weight] = {}
        self.vectors = {
            name: _Ones(shape) for part in layout.parts() for name, shape in layout.vector_shapes(part).items()
        }
        self.matrices: dict[str, InMemoryWeight] = {}

        table_shapes = layout.matrices(None)
        for module, weight_format in ((layout.names.embedding, mix.embedding), (layout.head, mix.head)):
            shape = table_shapes[module]
            self._add(module, shape, weight_format, self._transform(module, shape[1]))
        for index, layer in enumerate(layout.spec.layers):
            formats = mix.layers[index % len(mix.layers)]
            for site in layer.sites:
                if site.stays_dense:
                    for module in site.modules:
                        self._add_dense(module, site.shape(module))
                    continue
                transform = self._transform(next(iter(site.modules)), site.num_inputs)
                for module in site.modules:
                    weight_format = getattr(formats, _ROLES[module.rpartition(".")[2]])
                    self._add(module, site.shape(module), weight_format, transform)

    def _add(
        self, module: str, shape: tuple[int, int], weight_format: WeightFormat, transform: InputTransform | None
    ) -> None:
        role = module.rpartition(".")[2]
        if (role, weight_format) not in self._weights:
            self._weights[role, weight_format] = random_weight(weight_format, shape, self._device, _seed(role))
        self.matrices[module] = InMemoryWeight(self._weights[role, weight_format], transform)

    def _add_dense(self, module: str, shape: tuple[int, int]) -> None:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(_seed(module))) * shape[1] ** -0.5
        self.matrices[module] = InMemoryWeight(DenseWeight(values.to(self._device, torch.float16)))

    def _transform(self, module: str, width: int) -> InputTransform | None:
        """As the default recipe writes it: scales of both signs, and then a rotation."""
        if not self._mix.is_rotated:
            return None
        transform = random_transform(width, permute=False, hadamard=math.gcd(width, 128), seed=_seed(module))
        signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(_seed(module) + 1)) * 2 - 1
        return replace(transform, scale=transform.scale * signs)


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())
