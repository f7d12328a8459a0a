"""`--quantization`, which nybble reads from the checkpoint, and so can only confirm."""

from functools import partial
from pathlib import Path

from nybble.vllm.rules import Outcome, already
from nybble_model.adapters.finding import find_base
from nybble_model.errors import NybbleError
from nybble_model.storage.folder import IsAdapterError
from nybble_model.storage.gguf_choice import GgufNotDownloadedError
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.quantization_config import GGUF, read_settings
from nybble_server.config import ModelConfig

_FLAG = "--quantization"

# vLLM names a kernel where a checkpoint names a format.
_FORMATS = {
    "awq-marlin": "awq",
    "auto-awq": "awq",
    "gptq-marlin": "gptq",
    "gptq-bitblas": "gptq",
    "auto-gptq": "gptq",
    "marlin": "gptq",
    "modelopt-fp4": "modelopt",
    "modelopt-mixed": "modelopt",
}


def confirm_quantization(asked: object, model: str | Path, config: ModelConfig) -> Outcome:
    """Raise NybbleError unless the model is in the format that was asked for. It downloads no weights."""
    if not isinstance(asked, str):
        raise NybbleError(f"{_FLAG} cannot be {asked!r}.", "Give the name of a format, such as awq.")
    name = asked.lower().replace("_", "-")
    found = _format_of(model, config)
    if _FORMATS.get(name, name) == found:
        return already(f"{_FLAG} {asked}", f"the checkpoint is in the {found} format")
    if found != "dense":
        cause = f"{_FLAG} {asked} does not match the checkpoint, which is in the {found} format."
        raise NybbleError(cause, "Leave it out: the format is read from the checkpoint.")
    bits = 8 if "8" in name else 4
    cause = f"{_FLAG} {asked} does not match the checkpoint, which is not quantized."
    raise NybbleError(cause, f"Use --bits {bits} in its place to quantize it at load, or run `nybble quantize`.")


def _format_of(model: str | Path, config: ModelConfig) -> str:
    """That of a model, or of an adapter's base."""
    resolve = partial(
        resolve_model,
        config_only=True,
        overrides=config.hf_overrides,
        download_dir=config.download_dir,
        takes_gguf=True,
    )
    try:
        folder = resolve(model, config.revision)
    except GgufNotDownloadedError:
        return GGUF
    except IsAdapterError:
        adapted = find_base(model, config.revision, overrides=config.hf_overrides, download_dir=config.download_dir)
        folder = resolve(adapted.base, adapted.base_revision, beside_adapter=adapted.is_beside_base)
    return read_settings(folder.path).method
