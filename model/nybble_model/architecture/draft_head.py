"""The spec of a multi-token-prediction (MTP) head, which drafts tokens for speculative decoding."""

from dataclasses import dataclass

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.spec import LayerSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftHeadSpec:
    """final_norm(layer(projection(embedding_norm(e) | hidden_norm(h)))), from which the model's head gives logits.

    h is the model's output at a position, after its final norm, and e is the embedding of the token that follows.
    The logits are those of the token after that. To draft further, the head takes its own output as h.
    """

    prefix: str  # of all its tensors' names
    embedding_norm: NormSpec
    hidden_norm: NormSpec
    projection: str  # the module of a matrix [hidden_size, 2 * hidden_size]
    layer: LayerSpec  # with full attention
    final_norm: NormSpec
    skippable: tuple[str, ...] = ()  # fnmatch patterns of tensors under `prefix` that it does not read
