"""Stage: the default recipe on the device, for a random model with one layer of the main model's shapes."""

import time

import torch

from gpu_stages.job import Job
from gpu_stages.random_checkpoint import write_dense
from gpu_stages.random_model import llama_config
from nybble_model.storage.hub import resolve_model
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe

_MAX_VOCAB = 8192  # the tables' work is like the layer's, and writing them is slow
# Rounding Gaussian weights to 4 bits leaves a relative error near 0.1, and logits of unit variance then a KL
# divergence of a few hundredths. An unrelated model is at 1.
_MAX_KL = 0.15


def prepare(job: Job) -> None:
    """Quantize beside the other stages, so its time is only an upper bound."""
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
