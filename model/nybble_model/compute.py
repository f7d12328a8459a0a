"""The user's settings for where a model runs and in what precision."""

from dataclasses import dataclass
from typing import Literal, get_args

from nybble_model.errors import check_choice, check_positive

Device = Literal["auto", "cpu", "cuda"]
BackendName = Literal["auto", "triton", "cpu", "reference"]
Dtype = Literal["auto", "float16", "bfloat16", "float32"]
KvCacheDtype = Literal["auto", "int8"]
Activations = Literal["auto", "int8", "float"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ComputeConfig:
    device: Device = "auto"
    backend: BackendName = "auto"
    dtype: Dtype = "auto"  # of the KV cache, and on a GPU of the activations too
    kv_cache_dtype: KvCacheDtype = "auto"  # auto: `dtype`
    activations: Activations = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        check_choice("--device", self.device, get_args(Device))
        check_choice("--backend", self.backend, get_args(BackendName))
        check_choice("--dtype", self.dtype, get_args(Dtype))
        check_choice("--kv-cache-dtype", self.kv_cache_dtype, get_args(KvCacheDtype))
        check_choice("--activations", self.activations, get_args(Activations))
        check_positive("--threads", self.threads)
