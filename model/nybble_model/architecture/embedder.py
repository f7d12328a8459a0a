"""An embedder as plain data: how a text becomes tokens, and how the decoder's outputs for those become one vector."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from nybble_model.architecture.config import Config

# Under the names that sentence-transformers gives them. The vectors of several modes are joined.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]  # torch.nn's classes


class DenseModule(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A linear layer and an activation. With `has_residual` its input is added, projected if the widths differ."""

    weights_file: str  # within the model's folder
    in_features: int
    out_features: int
    has_bias: bool
    activation: Activation
    has_residual: bool


class LayerNormModule(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """torch's LayerNorm, with a weight and a bias."""

    weights_file: str
    dimension: int


class NormalizeModule(msgspec.Struct, frozen=True, tag=True):
    """Scales a vector to a length of 1."""


VectorModule = DenseModule | LayerNormModule | NormalizeModule


class ChatInput(msgspec.Struct, frozen=True, kw_only=True):
    """A text goes through the chat template as the user's message, and its prompt as the system's."""

    has_parts: bool  # a message's content is a list of parts, and not a string
    add_generation_prompt: bool


class Embedder(msgspec.Struct, frozen=True, kw_only=True):
    """The steps from a text to its embedding, in order. The defaults are vLLM's for a model that states none."""

    prompts: dict[str, str] = {}  # by name, what may be put before a text
    default_prompt_name: str | None = None
    lowercases: bool = False
    chat: ChatInput | None = None
    max_tokens: int | None = None  # None: the context
    truncation_side: Literal["left", "right"] = "right"

    hidden_size: int
    modes: tuple[PoolingMode, ...] = ("lasttoken",)
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    modules: tuple[VectorModule, ...] = ()
    normalize: bool = True
    truncate_dim: int | None = None  # sentence-transformers does not normalize again after this cut

    default_dimensions: int | None = None  # for a request that gives no `dimensions`
    matryoshka_dimensions: tuple[int, ...] | None = None  # all that a request may give. None: any.

    @property
    def modules_width(self) -> int:
        """The length of the vector that the last of `modules` gives."""
        widths = [module.out_features for module in self.modules if isinstance(module, DenseModule)]
        return widths[-1] if widths else len(self.modes) * self.hidden_size

    @property
    def width(self) -> int:
        """The length of a whole embedding."""
        return min(self.modules_width, self.truncate_dim or self.modules_width)

    def dimensions_fault(self, dimensions: int) -> str | None:
        """None if an embedding may be cut to that length, and otherwise a sentence with those that it may have."""
        if self.matryoshka_dimensions is None:
            return None if 0 < dimensions <= self.width else f"Use 1 to {self.width}."
        allowed = sorted({self.width, *(count for count in self.matryoshka_dimensions if count < self.width)})
        return None if dimensions in allowed else f"The model was trained for: {', '.join(map(str, allowed))}."


def is_base_class(class_name: str, model_type: str) -> bool:
    """Whether it is transformers' class for a decoder of that type without a head, such as Qwen3Model for qwen3."""
    stems = {stem.replace("_", "") for stem in (model_type, model_type.removesuffix("_text"))}
    return class_name.endswith("Model") and class_name.removesuffix("Model").replace("_", "").lower() in stems


def is_base_model(fields: Mapping[str, Any]) -> bool:
    """Whether the contents of a config.json describe a decoder without a head."""
    config = Config(fields)
    model_type = config.get("model_type", str, "")
    return any(is_base_class(str(name), model_type) for name in config.get("architectures", list, []))
