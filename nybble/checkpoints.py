"""The functions that describe and convert checkpoints. `model` is a folder or a Hub id.

Each imports what it needs when called, so that `nybble serve` and `--help` do not wait for torch.
"""

from pathlib import Path
from typing import Any, Literal, get_args

from nybble_model.compute import ComputeConfig, KvCacheDtype
from nybble_model.errors import check_choice
from nybble_model.storage.hub import resolve_model
from nybble_server.config import EngineConfig

ExportFormat = Literal["dense", "gptq", "compressed-tensors"]
ExportDtype = Literal["float32", "float16", "bfloat16"]
PlannedDevice = Literal["cuda", "cpu"]


def inspect(
    model: str | Path,
    *,
    revision: str | None = None,
    config_only: bool = False,
    device_memory: str | None = None,
    device: PlannedDevice = "cuda",
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int = 64,
    kv_cache_dtype: KvCacheDtype = "auto",
    gpu_memory_utilization: float = 0.9,
) -> dict[str, Any]:
    """A checkpoint's format, size, recorded quality and memory needs, as plain data.

    Only settings are read with `config_only`, or if `model` is a config.json or a folder without weights.
    The keywords after it are those of `serve`, and with any of them the result has a `plan` of each device.
    """
    check_choice("--device", device, get_args(PlannedDevice))
    serving = EngineConfig(
        compute=ComputeConfig(kv_cache_dtype=kv_cache_dtype),
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        gpu_memory_utilization=gpu_memory_utilization,
    )
    if (path := Path(model).expanduser()).name == "config.json" and path.is_file():
        model, config_only = path.parent, True
    folder = resolve_model(model, revision, config_only=config_only)
    from nybble.planning import describe_plan
    from nybble.summary import open_model, summarize

    opened = open_model(folder.path, config_only=config_only)
    wants_plan = device_memory is not None or device != "cuda" or serving != EngineConfig()
    plan = describe_plan(opened, serving, device_memory, on_gpu=device == "cuda") if wants_plan else None
    return summarize(opened, folder.name) | {"plan": plan}


def export(
    model: str | Path,
    output: str | Path,
    *,
    format: ExportFormat = "dense",
    dtype: ExportDtype | None = None,
    revision: str | None = None,
) -> Path:
    """Write a checkpoint that other tools open, and return its path.

    `dtype` is that of the weights that are not packed. For "dense" it is float32 by default, which is exact.
    """
    check_choice("--format", format, get_args(ExportFormat))
    check_choice("--dtype", dtype or "float32", get_args(ExportDtype))
    folder, output = resolve_model(model, revision), Path(output).expanduser()
    from nybble_model.checkpoint import Checkpoint
    from nybble_model.export.compressed_tensors import CompressedTensorsExport
    from nybble_model.export.dense import export_dense
    from nybble_model.export.gptq import GptqExport

    checkpoint = Checkpoint(folder.path)
    if format == "dense":
        export_dense(checkpoint, output, dtype or "float32")
    else:
        (GptqExport(checkpoint) if format == "gptq" else CompressedTensorsExport(checkpoint)).write(output, dtype)
    return output
