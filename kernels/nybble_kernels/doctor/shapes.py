"""The model sizes and weight formats that kernels are tuned and benchmarked for."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from nybble_kernels.doctor.inputs import random_weight
from nybble_kernels.weight_format import WeightFormat
from nybble_kernels.weights import Weight

GROUP_SIZE = 128


class ModelShape(NamedTuple):
    """The sizes of a model, named as in a Llama's config.json."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    num_hidden_layers: int
    vocab_size: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def kv_width(self) -> int:
        """The channels of a token's keys, or of its values."""
        return self.head_dim * self.num_key_value_heads

    def linears(self) -> list[tuple[int, int]]:
        """(N, K) of a layer's matmuls as the decoder fuses them: qkv, out, gate with up, down."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        return [(hidden + 2 * self.kv_width, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]


MODELS = {
    "7b": ModelShape(4096, 14336, 32, 8, 32, 32768),  # Mistral-7B
    "32b": ModelShape(5120, 27648, 40, 8, 64, 152064),  # Qwen2.5-32B
}


class LayerFormats(NamedTuple):
    """The formats of one layer's matrices."""

    query: WeightFormat
    key_value: WeightFormat
    output: WeightFormat
    gate_up: WeightFormat
    down: WeightFormat


class Mix(NamedTuple):
    """The formats of a model's matrices."""

    layers: tuple[LayerFormats, ...]  # which take turns through the model
    embedding: WeightFormat
    head: WeightFormat
    is_rotated: bool  # whether each matrix's input is scaled and then rotated in Hadamard blocks of 128

    def matmuls(self, model: ModelShape) -> list[tuple[WeightFormat, tuple[int, int]]]:
        """The distinct formats and (N, K) of the model's matmuls. Queries, keys and values of one format are fused."""
        qkv, output, gate_up, down = model.linears()
        matmuls = []
        for layer in self.layers:
            if layer.query == layer.key_value:
                matmuls.append((layer.query, qkv))
            else:
                matmuls += [(layer.query, output), (layer.key_value, (2 * model.kv_width, model.hidden_size))]
            matmuls += [(layer.output, output), (layer.gate_up, gate_up), (layer.down, down)]
        matmuls.append((self.head, (model.vocab_size, model.hidden_size)))
        return list(dict.fromkeys(matmuls))


def affine(bits: int, group_size: int = GROUP_SIZE, *, zeros: bool = False) -> WeightFormat:
    """An affine format, by default a symmetric one."""
    return WeightFormat(bits=bits, group_size=group_size, has_zeros=zeros)


def trellis(bits: int) -> WeightFormat:
    """A trellis format, with the long groups that suit it."""
    return WeightFormat(type="trellis", bits=bits, group_size=1024)


def _uniform(layers: WeightFormat, *, is_rotated: bool) -> Mix:
    head = affine(6, zeros=layers.has_zeros)
    return Mix((LayerFormats(layers, layers, layers, layers, layers),), layers, head, is_rotated)


PLAIN = affine(4, zeros=True)  # as in most GPTQ and AWQ checkpoints
PAIRS = WeightFormat(type="codebook", bits=8, group_size=GROUP_SIZE, weights_per_code=2)  # HIGGS at 4 bits
MIXES = {
    "plain": _uniform(PLAIN, is_rotated=False),
    "higgs": _uniform(PAIRS, is_rotated=True),
    "trellis": Mix((LayerFormats(*[trellis(4)] * 5),), embedding=trellis(4), head=trellis(6), is_rotated=True),
    # After what the default recipe gave Granite 3.3 2B and SmolLM2 1.7B at --bits 4, with its rarer choices too.
    "recipe": Mix(
        layers=(
            LayerFormats(affine(4, 256), affine(5), affine(4), affine(4), affine(5, 256)),
            LayerFormats(affine(4, 256), affine(5), affine(4), affine(4), affine(4)),
            LayerFormats(affine(3), affine(5, zeros=True), affine(4), affine(4, 256), affine(5)),
            LayerFormats(affine(4), affine(6), affine(4), affine(4), affine(4)),
        ),
        embedding=affine(4),
        head=affine(6),
        is_rotated=True,
    ),
}


def four_bit_weights(device: torch.device) -> Iterator[Weight]:
    """A weight for each distinct matmul of `MODELS` in `MIXES`, made one at a time. The default recipe's come first."""
    matmuls = []
    for name in ("recipe", "trellis", "plain", "higgs"):
        for model in MODELS.values():
            matmuls += MIXES[name].matmuls(model)
    for weight_format, shape in dict.fromkeys(matmuls):
        yield random_weight(weight_format, shape, device)
