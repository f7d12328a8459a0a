"""Finds the folder that `serve` and `LLM` load: the model as it is, or a cached quantized copy."""

import logging
import re
import time
from dataclasses import replace
from pathlib import Path

from nybble_kernels.cache import cache_root
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError
from nybble_model.storage.folder import MANIFEST, ModelFolder
from nybble_model.storage.hub import resolve_model, resolve_tokenizer
from nybble_model.textfiles import read_json_object
from nybble_quantize.job.identity import run_identity
from nybble_quantize.job.recipe import Recipe
from nybble_server.config import ModelConfig

log = logging.getLogger(__name__)


def locate_model(model: str | Path, config: ModelConfig, compute: ComputeConfig) -> Path:
    """The folder to load, downloaded and quantized first if need be."""
    if config.bits is None:
        return resolve_model(model, config.revision).path
    tokenizer = str(resolve_tokenizer(config.tokenizer)) if config.tokenizer else None
    recipe = Recipe(samples=0, bits=float(config.bits), device=compute.device, tokenizer=tokenizer, evidence_tokens=256)
    source = resolve_model(model, config.revision)
    if read_json_object(source.path / "config.json").get("quantization_config") is not None:
        raise NybbleError(f"{model} is already quantized.", "Leave out --bits.")

    folder = _cache_folder(source, recipe)
    message = "Using %g bits without calibration, cached in %s. `nybble quantize` loses less quality."
    log.info(message, config.bits, folder)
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


def _cache_folder(source: ModelFolder, recipe: Recipe) -> Path:
    model_name = re.sub(r"[^\w.-]", "_", Path(source.name).resolve().name)[:80]
    identity = run_identity(source, replace(recipe, device="auto"))[:12]
    return cache_root() / f"{model_name}-{recipe.bits:g}bit-{identity}"
