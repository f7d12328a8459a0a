"""Finds the folder that `serve` and `chat` run: the model as it is, or a cached quantized copy."""

import logging
import re
import time
from dataclasses import replace
from pathlib import Path

from nybble_kernels.cache import cache_root
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError
from nybble_model.storage.folder import MANIFEST
from nybble_model.storage.hub import resolve_model, resolve_tokenizer
from nybble_model.textfiles import read_json_object
from nybble_quantize.job.identity import run_identity
from nybble_quantize.job.recipe import Recipe

log = logging.getLogger(__name__)


def locate_model(
    model: str | Path, revision: str | None, bits: float | None, compute: ComputeConfig, tokenizer: str | None
) -> Path:
    if bits is None:
        return resolve_model(model, revision).path
    tokenizer = tokenizer and str(resolve_tokenizer(tokenizer))
    recipe = Recipe(samples=0, bits=float(bits), device=compute.device, tokenizer=tokenizer, evidence_tokens=256)
    source = resolve_model(model, revision)
    if read_json_object(source.path / "config.json").get("quantization_config") is not None:
        raise NybbleError(f"{model} is already quantized.", "Leave out --bits.")
    name = re.sub(r"[^\w.-]", "_", Path(source.name).resolve().name)[:80]
    folder = cache_root() / f"{name}-{bits:g}bit-{run_identity(source, replace(recipe, device='auto'))[:12]}"
    log.info("Using %g bits without calibration, cached in %s. `nybble quantize` loses less quality.", bits, folder)
    while not (folder / MANIFEST).is_file():
        from nybble_model.storage.writer import OutputTakenError
        from nybble_quantize.job.pipeline import quantize_model

        try:
            quantize_model(source, folder, recipe, threads=compute.threads)
        except OutputTakenError:  # replicas that share a cache start together, and one of them does the work
            if folder.exists() and not (folder / MANIFEST).is_file():
                raise NybbleError(f"The cached copy {folder} is incomplete.", "Remove it.") from None
            time.sleep(1)
    return folder
