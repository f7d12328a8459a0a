"""Which part of the model one rank holds."""

from dataclasses import dataclass

from nybble_model.spec import ModelSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    mlp: range  # intermediate channels
    vocab: range

    @staticmethod
    def whole(spec: ModelSpec) -> "Shard":
        return Shard(
            layers=range(spec.num_layers),
            heads=range(spec.num_attention_heads),
            kv_heads=range(spec.num_key_value_heads),
            mlp=range(spec.intermediate_size),
            vocab=range(spec.vocab_size),
        )


def span(items: range, width: int = 1, offset: int = 0) -> slice:
    """The channels of `items`, each of which is `width` channels wide."""
    return slice(offset + items.start * width, offset + items.stop * width)
