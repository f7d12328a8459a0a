"""Stage: the trellis search, and the default recipe for a random model with one layer of the main model's shapes."""

import time

import torch

from gpu_stages.job import Job
from gpu_stages.random_checkpoint import write_dense
from gpu_stages.random_model import llama_config
from nybble_kernels.doctor.inputs import randn
from nybble_kernels.trellis import CODES
from nybble_kernels.triton import trellis_search
from nybble_model.storage.hub import resolve_model
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.methods import beam

_MAX_VOCAB = 8192  # the tables' work is like the layer's, and writing them is slow
# Rounding Gaussian weights to 4 bits leaves a relative error near 0.1, and logits of unit variance then a KL
# divergence of a few hundredths. An unrelated model is at 1.
_MAX_KL = 0.15
_NUM_PATHS = 16
_COMPARED_ROWS = 256  # the reference is slow
_MAX_LOSS_RATIO = 1.03  # the two searches choose other symbols, of the same quality


def prepare(job: Job) -> None:
    """Quantize beside the other stages, so the times are only upper bounds."""
    with job.attempt("the trellis search"):
        _check_search(job)
    job.release_memory()
    if job.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(job.device)
    _check_recipe(job)


def _check_search(job: Job) -> None:
    """Compare the kernel's loss on one lane of Gaussian weights with the reference's."""
    code, (num_steps, num_rows) = CODES[4], job.sizes.searched_lane
    weights = randn(num_steps, num_rows).to(job.device)
    scales = torch.full_like(weights, 4 / code.center)  # the code's values end at four deviations
    shares = (randn(num_steps, num_steps, seed=1).tril(-1) * num_steps**-0.5).to(job.device)
    lower, variances = shares + torch.eye(num_steps, device=job.device), torch.ones(num_steps, device=job.device)
    for _ in range(1 if job.is_rehearsal else 2):  # the first compiles
        job.synchronize()
        start_s = time.monotonic()
        symbols = trellis_search.search_lane(weights, weights, scales, lower, variances, code, _NUM_PATHS)
        job.synchronize()
        seconds = time.monotonic() - start_s

    weights, scales, symbols = (tensor[:, :_COMPARED_ROWS] for tensor in (weights, scales, symbols))
    expected = beam.search_lane(weights, weights, scales, lower, variances, code, _NUM_PATHS)
    errors = [lower @ (weights - scales * beam.lane_values(found, code)) for found in (symbols, expected)]
    ratio = float(errors[0].square().sum() / errors[1].square().sum())
    job.check("trellis search", None if ratio <= _MAX_LOSS_RATIO else f"its loss is {ratio:.3f} times the reference's")
    job.note(
        f"The trellis search with {_NUM_PATHS} paths: {seconds / (num_steps * num_rows) * 1e9:.2f} ns a weight "
        f"beside the other stages, and {ratio:.3f} times the reference's loss.",
        seconds=seconds,
    )


def _check_recipe(job: Job) -> None:
    shape = job.sizes.main_model
    shape = shape._replace(num_hidden_layers=1, vocab_size=min(shape.vocab_size, _MAX_VOCAB))
    source, output = job.scratch / "dense-model", job.scratch / "quantized-model"
    job.log("writing a dense model")
    write_dense(source, llama_config(shape, job.sizes.max_model_len), job.device)

    job.log("quantizing")
    samples, seq_len = job.sizes.calibration
    recipe = Recipe(device=job.device.type, samples=samples, seq_len=seq_len)
    start_s = time.monotonic()
    # Threads that spin while they wait for each other are many times slower than one on cores that are all in use.
    manifest = quantize_model(resolve_model(source), output, recipe, threads=1)
    seconds = time.monotonic() - start_s
    assert manifest.evidence is not None
    kl = manifest.evidence.kl
    job.check("KL divergence", None if kl <= _MAX_KL else f"it is {kl:.3f}, and the limit {_MAX_KL}", kl=kl)
    peak_bytes = torch.cuda.max_memory_allocated(job.device) if job.device.type == "cuda" else 0
    job.note(
        f"One {job.sizes.main_name} layer and tables of {shape.vocab_size} rows, on {samples} windows of {seq_len}: "
        f"{seconds:.0f} s beside the other stages, a peak of {peak_bytes / 1e9:.1f} GB on the card, KL {kl:.3f}.",
        seconds=seconds,
        peak_bytes=peak_bytes,
    )
