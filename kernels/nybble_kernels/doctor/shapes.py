"""The model sizes that kernels are tuned and benchmarked for."""

from collections.abc import Iterator
from typing import NamedTuple

from nybble_kernels.doctor.inputs import random_affine, random_codebook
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

    def linears(self) -> list[tuple[int, int]]:
        """(N, K) of a layer's matmuls as the decoder fuses them: qkv, out, gate with up, down."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        kv = hidden // self.num_attention_heads * self.num_key_value_heads
        return [(hidden + 2 * kv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]


MODELS = {
    "7b": ModelShape(4096, 14336, 32, 8, 32, 32768),  # Mistral-7B
    "32b": ModelShape(5120, 27648, 40, 8, 64, 152064),  # Qwen2.5-32B
}
LINEARS = [shape for model in MODELS.values() for shape in model.linears()]


def four_bit_weights() -> Iterator[Weight]:
    """An affine weight and a codebook of pairs for each of `LINEARS`, made one at a time."""
    for shape in LINEARS:
        yield random_affine(*shape, 4, GROUP_SIZE)
        yield random_codebook(*shape, 8, GROUP_SIZE, pairs=True)
