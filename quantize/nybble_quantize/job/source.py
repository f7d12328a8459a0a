"""Which models the quantizer can start from: dense ones, and those that were published in FP8 or FP4."""

from typing import TypeVar, cast

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.outline import Outline
from nybble_model.storage.quantization_config import QuantizationSettings

_Model = TypeVar("_Model", bound=Checkpoint | Outline)


def as_unquantized(model: _Model, name: str, remedy: str) -> _Model:
    """The model with every matrix dense. One that was quantized to integers is refused, with that remedy."""
    if not model.source.quantization.can_be_source:
        raise NybbleError(f"{name} is already quantized.", remedy)
    return model if model.format == "dense" else cast(_Model, model.dequantized())


def rounding_notes(settings: QuantizationSettings) -> list[str]:
    """What to tell of a source that was rounded before. Nothing, for a dense one."""
    if not settings.float_formats:
        return []
    return [
        f"The source was already rounded to {' and '.join(settings.float_formats)}, so quantizing rounds its weights "
        "a second time. Any loss is measured against that source, which nybble can also serve as it is."
    ]
