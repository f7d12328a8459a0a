"""What is measured in a row's own process: the cost of quantizing, and the speed of decoding."""

import platform
import re
import statistics
import time
from pathlib import Path

import msgspec
import torch

from nybble.llm import LLM
from nybble.text_writer import open_writer
from nybble_model.compute import Device
from nybble_model.progress import stage
from nybble_model.storage.content import ModelContent
from nybble_model.storage.folder import ModelFolder
from nybble_quantize.data.corpora import Row
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe

_DECODED_TOKENS = 32
_LEAST_RUNS = 4  # the first only warms up
_LEAST_TIMED_S = 1.0  # a fast model runs more often, so that a hiccup of the machine does not decide its figure


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """What making a checkpoint took."""

    digest: str  # of the checkpoint that was made
    seconds: float
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None


class Speed(msgspec.Struct, frozen=True):
    """How fast one sequence is decoded."""

    tokens_per_s: float


def device_name(device: torch.device) -> str:
    """The processor's make. Times that were measured on another one do not belong in the same table."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"CPU ({found[1] if found else platform.machine()})"  # Linux names no Arm processor


def measure_cost(source: ModelFolder, output: Path, recipe: Recipe, rows: list[Row] | None, threads: int) -> Cost:
    """Quantize. The peaks are the process's, so it must have done nothing else."""
    # A checkpoint is there only if a run ended between writing it and recording its cost.
    manifest = quantize_model(
        source, output, recipe, rows=rows, open_writer=open_writer, overwrite=True, threads=threads
    )
    return Cost(
        digest=ModelContent(output).digest,
        seconds=manifest.cost.seconds,
        peak_memory_bytes=manifest.cost.peak_memory_bytes,
        peak_gpu_memory_bytes=torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None,
    )


def measure_speed(folder: Path, tokenizer: Path, context: int, device: Device, threads: int) -> Speed:
    """Decode from a prompt of one token, so that every step is a decode step. Draft tokens would favour some texts."""
    num_tokens = min(_DECODED_TOKENS, context - 1)
    seconds: list[float] = []
    with (
        LLM(
            folder,
            tokenizer=tokenizer,
            device=device,
            threads=threads,
            max_model_len=num_tokens + 1,
            max_num_seqs=1,
            num_speculative_tokens=0,
            weight_cache="off",  # so that no row leaves a file, or times the disk
            verify=False,  # its files are verified when it is scored
        ) as llm,
        stage("Timing the decoding"),
    ):
        while len(seconds) < _LEAST_RUNS or sum(seconds) < _LEAST_TIMED_S:
            started_s = time.perf_counter()
            llm.generate([0], max_tokens=num_tokens, temperature=0, ignore_eos=True)
            seconds.append(time.perf_counter() - started_s)
    return Speed(num_tokens / statistics.median(seconds[1:]))
