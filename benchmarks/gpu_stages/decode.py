"""Stage: whole captured steps of random models, with no scheduler or HTTP, and sampling from their logits."""

from functools import partial
from itertools import product
from typing import Any

import torch

from gpu_stages.job import Job
from gpu_stages.random_model import few_layers, llama_config
from gpu_stages.steps import Steps
from nybble_kernels.backend import Backend, Draw
from nybble_kernels.doctor.shapes import MIXES
from nybble_kernels.doctor.timing import time_on_host

TIMED_MIXES = ("recipe", "plain")
_DECODE_TABLE = (
    "A decode step at {} tokens of context, by sequences: ms, and the share of the bandwidth at which it reads its "
    "weights (with the KV cache too). H100 target: 70%. A mixture's weights are those that one token reads."
)
_PROMPT_TABLE = "A prompt's step, by tokens: ms (the layers' TFLOP/s)."
_SAMPLE_TABLE = "Sampling, by sequences: us, with the wait for the result."
_DRAWS = {
    "greedy": Draw(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.5),
    "top-p": Draw(temperature=0.8, top_k=0, top_p=0.95, min_p=0.0, uniform=0.5),
}


def captured_steps(job: Job, ops: Backend[Any], config: dict[str, Any], mix_name: str, max_prompt: int = 0) -> Steps:
    """A model that is ready to decode at the timed context, and to compute a prompt as its first sequence."""
    lengths = [job.sizes.decode_context] * job.sizes.decode_batches[-1]
    lengths[0] = max(lengths[0], max_prompt)
    steps = Steps(job, ops, config, MIXES[mix_name], lengths=lengths, max_tokens=max(len(lengths), max_prompt))
    steps.capture()
    steps.fill_caches()
    return steps


def write_decode_step(job: Job, steps: Steps, num_seqs: int) -> None:
    """Set up a step that computes the last token of the timed context, for that many sequences."""
    context = job.sizes.decode_context
    steps.write(dict.fromkeys(range(num_seqs), range(context - 1, context)))


def prepare(job: Job) -> None:
    """Compile each model's kernels, on a few of its layers."""
    ops = job.model_backend()
    for model, mix_name in job.share(_timed(job)):
        with job.attempt(f"compiling {model}, {mix_name}"):
            config = few_layers(_config(job, model), MIXES[mix_name])
            captured_steps(job, ops, config, mix_name, max(_prompts(job, model), default=0))
            job.synchronize()
        job.release_memory()


def measure(job: Job) -> None:
    """Time each model in its mixes of formats."""
    ops = job.model_backend()
    for model, mix_name in _timed(job):
        with job.attempt(f"{model}, {mix_name}"):
            try:
                _time_model(job, ops, model, mix_name)
            except torch.OutOfMemoryError:
                job.note(f"The {model} model in the {mix_name} formats does not fit this card.")
        job.release_memory()
    with job.attempt("sampling"):
        _time_sampling(job, ops)


def _timed(job: Job) -> list[tuple[str, str]]:
    """The names of each timed model and of its mix."""
    sizes = job.sizes
    return [*product(sizes.models, TIMED_MIXES), (sizes.main_name, "trellis"), (sizes.mixture_name, "recipe")]


def _config(job: Job, model: str) -> dict[str, Any]:
    sizes = job.sizes
    return sizes.mixture if model == sizes.mixture_name else llama_config(sizes.models[model], sizes.max_model_len)


def _prompts(job: Job, model: str) -> tuple[int, ...]:
    """Only the main model's are timed, since capturing long steps is slow."""
    return job.sizes.timed_prompts if model == job.sizes.main_name else ()


def _time_model(job: Job, ops: Backend[Any], model: str, mix_name: str) -> None:
    sizes, config = job.sizes, _config(job, model)
    steps = captured_steps(job, ops, config, mix_name, max(_prompts(job, model), default=0))
    row = f"{model}, {mix_name}"
    table = _DECODE_TABLE.format(sizes.decode_context)
    job.figure(table, row, "GB", f"{steps.weights_bytes / 1e9:.2f}", weights_bytes=steps.weights_bytes)
    kv_bytes_per_seq = sizes.decode_context * steps.kv_bytes_per_token
    for num_seqs in sizes.decode_batches:
        write_decode_step(job, steps, num_seqs)
        seconds = _time_step(job, steps, f"{row}, decoding {num_seqs}", sizes.steps_per_lap)
        if model == sizes.mixture_name and num_seqs > 1:  # the bytes depend on the routes, which stay on the device
            job.figure(table, row, str(num_seqs), f"{seconds * 1e3:.2f}", seconds=seconds)
            continue
        share = steps.weights_bytes / seconds / job.bandwidth
        share_with_kv = share + num_seqs * kv_bytes_per_seq / seconds / job.bandwidth
        text = f"{seconds * 1e3:.2f}, {share:.0%} ({share_with_kv:.0%})"
        job.figure(table, row, str(num_seqs), text, seconds=seconds, bandwidth_share=share)

    shape = sizes.main_model  # whose prompts alone are timed
    flops_per_token = 2 * shape.num_hidden_layers * sum(n * k for n, k in shape.linears())
    for num_tokens in _prompts(job, model):
        steps.write({0: range(num_tokens)})
        seconds = _time_step(job, steps, f"{row}, a prompt of {num_tokens}", 1)
        text = f"{seconds * 1e3:.1f} ({num_tokens * flops_per_token / seconds / 1e12:.0f})"
        job.figure(_PROMPT_TABLE, row, str(num_tokens), text, seconds=seconds)


def _time_step(job: Job, steps: Steps, name: str, count: int) -> float:
    """The seconds of the step that has been written, over `count` in a row."""
    job.log(name)
    job.check(name, None if steps.replay().isfinite().all() else "the logits are not finite")

    def lap() -> None:
        for _ in range(count):
            steps.replay()
        job.synchronize()

    return time_on_host(lap) / count


def _time_sampling(job: Job, ops: Backend[Any]) -> None:
    vocab_size = max(shape.vocab_size for shape in job.sizes.models.values())
    for (name, draw), num_seqs in product(_DRAWS.items(), job.sizes.decode_batches):
        logits = 3 * torch.randn(num_seqs, vocab_size, device=job.device)
        sample = partial(ops.sample, logits, [draw] * num_seqs)
        sample()  # compiles
        seconds = time_on_host(sample)
        job.figure(_SAMPLE_TABLE, f"{name} of {vocab_size}", str(num_seqs), f"{seconds * 1e6:.0f}", seconds=seconds)
