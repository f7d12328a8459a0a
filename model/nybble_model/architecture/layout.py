"""Where a family stores each part of the decoder, and the shape that it must have."""

from dataclasses import dataclass
from typing import Literal

from nybble_model.architecture.spec import ModelSpec

# The linear layers of a block, grouped by the input that they share, in the order in which they run.
Role = Literal["qkv", "out", "up", "down"]
ROLES: tuple[Role, ...] = ("qkv", "out", "up", "down")


@dataclass(frozen=True, slots=True, kw_only=True)
class Names:
    """Module names as transformers has them. Those of a block are relative to `block`."""

    prefix: str  # of the base model; some files leave it out
    embedding: str
    final_norm: str
    head: str
    block: str  # with {} for the layer's index
    attention_norm: str
    mlp_norm: str
    linears: dict[Role, tuple[str, ...]]  # "up" is (gate, up) in a gated MLP
    position_embedding: str | None = None
    qk_norms: tuple[str, ...] = ()
    qkv_per_head: bool = False  # one qkv module with rows (head, part, channel) and not (part, head, channel)
    transposed: bool = False  # a block's dense matrices are stored [K, N]
    skippable: tuple[str, ...] = ()  # fnmatch patterns of tensors that the files may hold and nothing reads


@dataclass(frozen=True, slots=True)
class Layout:
    spec: ModelSpec
    names: Names

    @property
    def head(self) -> str:
        return self.names.embedding if self.spec.tie_word_embeddings else self.names.head

    def in_block(self, layer: int, name: str) -> str:
        return f"{self.names.block.format(layer)}.{name}"

    def linears(self, layer: int, role: Role) -> list[str]:
        return [self.in_block(layer, name) for name in self.names.linears[role]]

    def has_bias(self, role: Role) -> bool:
        return {"qkv": self.spec.qkv_bias, "out": self.spec.out_bias}.get(role, self.spec.mlp_bias)

    def is_transposed(self, module: str) -> bool:
        return self.names.transposed and module not in self.matrices(None)

    def parts(self) -> list[int | None]:
        """Every layer's index, then None for what lies outside the blocks."""
        return [*range(self.spec.num_layers), None]

    def matrices(self, layer: int | None) -> dict[str, tuple[int, int]]:
        """Module name -> (N, K)."""
        spec, hidden = self.spec, self.spec.hidden_size
        if layer is None:
            shapes = dict.fromkeys((self.names.embedding, self.head), (spec.vocab_size, hidden))
            if self.names.position_embedding:
                shapes[self.names.position_embedding] = (spec.max_position_embeddings, hidden)
            return shapes
        q, kv = spec.num_attention_heads * spec.head_dim, spec.num_key_value_heads * spec.head_dim
        qkv = self.linears(layer, "qkv")
        return {
            **{name: (n, hidden) for name, n in zip(qkv, (q, kv, kv) if len(qkv) == 3 else [q + 2 * kv], strict=True)},
            **dict.fromkeys(self.linears(layer, "out"), (hidden, q)),
            **dict.fromkeys(self.linears(layer, "up"), (spec.intermediate_size, hidden)),
            **dict.fromkeys(self.linears(layer, "down"), (hidden, spec.intermediate_size)),
        }

    def vectors(self, layer: int | None) -> dict[str, int]:
        """Tensor name -> length, for norms and biases."""
        if layer is None:
            return self._norm_vectors(self.names.final_norm)
        lengths = self._norm_vectors(self.in_block(layer, self.names.attention_norm))
        lengths |= self._norm_vectors(self.in_block(layer, self.names.mlp_norm))
        lengths |= {f"{self.in_block(layer, name)}.weight": self.spec.head_dim for name in self.names.qk_norms}
        shapes = self.matrices(layer)
        for role in filter(self.has_bias, ROLES):
            lengths |= {f"{module}.bias": shapes[module][0] for module in self.linears(layer, role)}
        return lengths

    def _norm_vectors(self, module: str) -> dict[str, int]:
        fields = ("weight", "bias") if self.spec.layer_norm else ("weight",)
        return {f"{module}.{field}": self.spec.hidden_size for field in fields}
