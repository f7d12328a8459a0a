"""The settings for where a model runs and in what precision."""

from dataclasses import dataclass
from typing import Literal

from nybble_model.errors import NybbleError, check_positive
from nybble_model.settings import check_settings, setting

Device = Literal["auto", "cpu", "cuda"]
BackendName = Literal["auto", "triton", "cpu", "reference"]
Dtype = Literal["auto", "float16", "bfloat16", "float32"]
KvCacheDtype = Literal["auto", "int8"]
Activations = Literal["auto", "int8", "float"]

_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def _parse_dtype(dtype: object) -> object:
    """Take vLLM's aliases, and torch's own dtypes, which print as torch.float16."""
    name = str(dtype).removeprefix("torch.")
    if not isinstance(dtype, str) and name == str(dtype):
        return dtype
    return _DTYPE_ALIASES.get(name, name)


def _parse_kv_cache_dtype(dtype: str) -> str:
    if isinstance(dtype, str):
        cause = f"--kv-cache-dtype cannot be {dtype!r}."
        if dtype.startswith("fp8"):
            raise NybbleError(cause, "Use int8, which is nybble's 8-bit KV cache.")
        if _parse_dtype(dtype) in _DTYPE_ALIASES.values():
            raise NybbleError(cause, f"Use --dtype {dtype}, which the KV cache follows.")
        if dtype == "int8_per_token_head":  # vLLM's name for the same layout
            return "int8"
    return dtype


@dataclass(frozen=True, slots=True, kw_only=True)
class ComputeConfig:
    """The device, the back end and the number types of each rank."""

    device: Device = setting("auto", "auto: a GPU if there is one.")
    backend: BackendName = setting("auto", "auto: triton on a GPU, otherwise cpu.")
    dtype: Dtype = setting(
        "auto",
        "Of the KV cache, and on a GPU of the activations too.",
        convert=_parse_dtype,
        metavar="auto|float16|bfloat16|float32",
    )
    kv_cache_dtype: KvCacheDtype = setting(
        "auto", "int8 nearly halves the KV cache. auto: as --dtype.", convert=_parse_kv_cache_dtype, metavar="auto|int8"
    )
    activations: Activations = setting("auto", "Inputs of packed layers. auto: int8 on a CPU.")
    enforce_eager: bool = setting(False, "On a GPU, launch each kernel directly, without CUDA graphs.")
    threads: int | None = setting(
        None, "Compute threads of each rank. Default: the cores that this process may use.", check=check_positive
    )

    def __post_init__(self) -> None:
        check_settings(self)
