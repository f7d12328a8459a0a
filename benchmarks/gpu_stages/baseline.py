"""Stage: what decoding takes without nybble, in transformers' `generate` with 16-bit weights."""

import time
from typing import Any

import torch
import transformers
from torch import Tensor

from gpu_stages.job import Job

_TABLE = "A decode step of one sequence in transformers {}, with 16-bit weights."
_NUM_RUNS = 3  # the fastest counts; the first compiles and the second may record graphs


def measure(job: Job) -> None:
    """Time the main model as it comes, and with a static cache, with which a GPU compiles the step into a graph."""
    sizes = job.sizes
    config = transformers.LlamaConfig(
        **sizes.main_model._asdict(), max_position_embeddings=sizes.max_model_len, eos_token_id=None
    )
    with job.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=job.dtype).eval()
    table = _TABLE.format(transformers.__version__)
    for cache in ("dynamic", "static"):
        with job.attempt(f"{cache} cache"):
            seconds = min(_time_step(job, model, cache) for _ in range(_NUM_RUNS))
            job.figure(table, f"{sizes.main_name}, {cache} cache", "ms", f"{seconds * 1e3:.2f}", seconds=seconds)


def _time_step(job: Job, model: Any, cache: str) -> float:
    """The seconds of a step of `generate`, from the end of the prompt's step on."""
    prompt = torch.ones(1, job.sizes.decode_context, dtype=torch.long, device=job.device)
    num_steps = 4 * job.sizes.steps_per_lap
    starts_s: list[float] = []

    def note_start(_: Tensor, scores: Tensor) -> Tensor:
        if not starts_s:
            job.synchronize()
            starts_s.append(time.perf_counter())
        return scores

    output = model.generate(
        prompt, max_new_tokens=num_steps + 1, do_sample=False, logits_processor=[note_start], cache_implementation=cache
    )
    job.synchronize()
    assert output.shape[1] == prompt.shape[1] + num_steps + 1
    return (time.perf_counter() - starts_s[0]) / num_steps
