"""The settings for where a model runs and in what precision."""

from dataclasses import dataclass
from typing import Literal

from nybble_model.errors import check_positive
from nybble_model.settings import check_settings, setting

Device = Literal["auto", "cpu", "cuda"]
BackendName = Literal["auto", "triton", "cpu", "reference"]
Dtype = Literal["auto", "float16", "bfloat16", "float32"]
KvCacheDtype = Literal["auto", "int8"]
Activations = Literal["auto", "int8", "float"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ComputeConfig:
    """The device, the back end and the number types of each rank."""

    device: Device = setting("auto", "auto: a GPU if there is one.")
    backend: BackendName = setting("auto", "auto: triton on a GPU, otherwise cpu.")
    dtype: Dtype = setting("auto", "Of the KV cache, and on a GPU of the activations too.")
    kv_cache_dtype: KvCacheDtype = setting("auto", "int8 nearly halves the KV cache. auto: as --dtype.")
    activations: Activations = setting("auto", "Inputs of packed layers. auto: int8 on a CPU.")
    threads: int | None = setting(
        None, "Compute threads of each rank. Default: the cores that this process may use.", check=check_positive
    )

    def __post_init__(self) -> None:
        check_settings(self)
