"""Refuses a GGUF model that cannot be served, from its headers alone."""

from nybble_model.architecture.families import read_layout
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.overrides import Overrides, apply_overrides
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.config import model_config
from nybble_model.storage.gguf.header import GgufModel


def check_settings(model: GgufModel, overrides: Overrides | None) -> Layout:
    """Check its metadata, and return its layout. A family's errors speak of a config.json, which it has none of."""
    config = apply_overrides(model_config(model), overrides)
    try:
        return read_layout(config)
    except NybbleError as error:
        cause = error.cause.replace("config.json", f"The config that is derived from {model.path}")
        raise NybbleError(cause, "Use another GGUF file, or the model that it was made from.") from None


def check_model(model: GgufModel, overrides: Overrides | None) -> None:
    """Check its metadata, and the names, shapes and block types of its tensors."""
    layout = check_settings(model, overrides)
    from nybble_model.storage.gguf.tensors import GgufTensors  # which imports torch

    GgufTensors(model, layout)
