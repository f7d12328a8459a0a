"""`nybble inspect` and `export`."""

import json
from typing import Annotated

from typer import Option

from nybble import checkpoints
from nybble.cli import options
from nybble.cli.summary import print_summary


def inspect(
    model: options.Model,
    as_json: Annotated[bool, Option("--json", help="Print all of it, layer by layer, as JSON.")] = False,
    revision: options.Revision = None,
    config_only: Annotated[bool, Option("--config-only", help="Neither download nor read the weights.")] = False,
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Plan the memory of such devices: 24GB, 24GiB or 4x24GB.")
    ] = None,
    device: Annotated[checkpoints.PlannedDevice, Option(help="The kind of device to plan for.")] = "cuda",
    tensor_parallel_size: options.TensorSize = None,
    pipeline_parallel_size: options.PipelineSize = None,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: Annotated[int, Option(help="Requests that run at once.")] = 64,
    kv_cache_dtype: options.KvCacheDtype = "auto",
    gpu_memory_utilization: Annotated[float, Option(help="The share of each device that may be used.")] = 0.9,
) -> None:
    """Show a checkpoint's format, size, recorded quality and memory needs. MODEL may be a config.json."""
    summary = checkpoints.inspect(
        model,
        revision=revision,
        config_only=config_only,
        device_memory=device_memory,
        device=device,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        kv_cache_dtype=kv_cache_dtype,
        gpu_memory_utilization=gpu_memory_utilization,
    )
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


def export(
    model: options.Model,
    output: options.Output,
    format: Annotated[
        checkpoints.ExportFormat, Option(help="dense is dequantized. The other two keep the codes as they are.")
    ] = "dense",
    dtype: Annotated[
        checkpoints.ExportDtype | None,
        Option(help="Of the weights that are not packed. Default: float32 for dense, which is exact; else as stored."),
    ] = None,
    revision: options.Revision = None,
) -> None:
    """Write a checkpoint in a form that other tools open."""
    print(f"Wrote {checkpoints.export(model, output, format=format, dtype=dtype, revision=revision)}")
