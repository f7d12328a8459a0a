"""Finds the folder that `serve` and `LLM` load: the model as it is, or a cached quantized copy."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from nybble_kernels.cache import NoCacheError, cache_root
from nybble_model.adapters.finding import find_base
from nybble_model.architecture.families import read_layout
from nybble_model.compute import ComputeConfig
from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_model.storage.content import ModelContent
from nybble_model.storage.digests import text_digest
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.folder import MANIFEST, IsAdapterError, ModelFolder, read_config
from nybble_model.storage.hub import resolve_model, resolve_tokenizer
from nybble_model.storage.manifest import QUANT_METHOD, read_manifest
from nybble_model.storage.quantization_config import read_settings
from nybble_model.storage.staging import OutputTakenError
from nybble_quantize.job.identity import run_identity
from nybble_quantize.job.recipe import Recipe, quick_recipe
from nybble_server.config import EngineConfig, LocatedModel, ModelConfig

log = logging.getLogger(__name__)

_QUICK_HASH_S = 0.25


def locate_served(
    model: str | Path, config: ModelConfig, compute: ComputeConfig, *, verify: bool = True
) -> LocatedModel:
    """As `locate_model`, but `model` may also be a LoRA adapter. --bits then applies to its base."""
    with contextlib.suppress(IsAdapterError):
        return LocatedModel(folder=locate_model(model, config, compute, verify=verify))
    found = find_base(model, config.revision, overrides=config.hf_overrides, download_dir=config.download_dir)
    log.info("%s is a LoRA adapter, which is applied to %s.", model, found.base)
    base_config = replace(config, revision=found.base_revision)
    folder = locate_model(found.base, base_config, compute, verify=verify, beside_adapter=found.is_beside_base)
    return LocatedModel(folder=folder, adapter=found.adapter.path, tokenizer=found.tokenizer)


def locate_model(
    model: str | Path, config: ModelConfig, compute: ComputeConfig, *, verify: bool = True, beside_adapter: bool = False
) -> Path:
    """The folder or GGUF file to load, downloaded and quantized if need be. With `verify`, its files are checked."""
    if config.bits is None:
        folder = resolve_model(
            model,
            config.revision,
            overrides=config.hf_overrides,
            download_dir=config.download_dir,
            takes_gguf=True,
            beside_adapter=beside_adapter,
        ).path
    else:
        folder = _quantized_copy(model, config.bits, config, compute, beside_adapter=beside_adapter)
    if verify and read_settings(folder).method == QUANT_METHOD:
        uses_tokenizer = not config.tokenizer
        uses_template = config.chat_template is None
        check_files(folder, read_manifest(folder), uses_tokenizer=uses_tokenizer, uses_template=uses_template)
    return folder


def draft_locator(config: ModelConfig, engine: EngineConfig) -> Callable[[], Path] | None:
    """What finds the folder of the draft model, if --speculative-config names one. It can be pickled."""
    speculation = engine.speculative_config
    if speculation is None or speculation.model is None:
        return None
    own_config = ModelConfig(bits=config.bits, revision=speculation.revision, download_dir=config.download_dir)
    return partial(_locate_draft, speculation.model, own_config, engine.compute, verify=engine.verify)


def _locate_draft(model: str, config: ModelConfig, compute: ComputeConfig, *, verify: bool) -> Path:
    """--bits holds for a draft model too, unless that is quantized already."""
    try:
        folder = locate_model(model, replace(config, bits=None), compute, verify=verify)
        if config.bits is None or read_settings(folder).method != "dense":
            return folder
        return locate_model(model, config, compute, verify=verify)
    except NybbleError as error:
        raise NybbleError(f"The draft model cannot be used. {error.cause}", error.remedy) from None


def _quantized_copy(
    model: str | Path, bits: float, config: ModelConfig, compute: ComputeConfig, *, beside_adapter: bool
) -> Path:
    tokenizer = str(resolve_tokenizer(config.tokenizer, download_dir=config.download_dir)) if config.tokenizer else None
    recipe = quick_recipe(bits, compute.device, tokenizer)
    source = resolve_model(model, config.revision, download_dir=config.download_dir, beside_adapter=beside_adapter)
    read_layout(read_config(source.path, config.hf_overrides))  # a wrong override is reported before the long part
    if not read_settings(source.path).can_be_source:
        raise NybbleError(f"{model} is already quantized.", "Leave out --bits.")

    content = ModelContent(source.path)
    _hash_weights(content)
    folder = _cache_folder(source, content, recipe)
    message = "Using %g bits without calibration, cached in %s. `nybble quantize` loses less quality."
    log.info(message, bits, folder)
    while not (folder / MANIFEST).is_file():
        with stage("Importing torch"):
            from nybble_quantize.job.pipeline import quantize_model

        try:
            quantize_model(source, folder, recipe, content=content, private=True, threads=compute.threads)
        except OutputTakenError:  # replicas that share a cache start together, and one of them does the work
            if folder.exists() and not (folder / MANIFEST).is_file():
                raise NybbleError(f"The cached copy {folder} is incomplete.", "Remove it.") from None
            with stage("Waiting for another process to quantize the model"):
                time.sleep(1)
    return folder


def _hash_weights(content: ModelContent) -> None:
    """Have `content` find its digest. If the cache does not remember that, the libraries are imported meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(copy_context().run, lambda: content.digest)  # the context holds the progress display
        if wait([hashing], _QUICK_HASH_S).not_done:
            with stage("Importing torch"):
                import_module("nybble_quantize.job.pipeline")
            with stage("Importing transformers"):  # for the tokenizer
                import_module("transformers")
        hashing.result()


def _cache_folder(source: ModelFolder, content: ModelContent, recipe: Recipe) -> Path:
    """Users who share a cache cannot read each other's copies, so each has their own."""
    try:
        root = cache_root()
    except NoCacheError as error:
        raise NybbleError(error.cause, error.remedy) from None
    name = Path(source.name).name if source.revision else source.path.name
    safe_name = re.sub(r"[^\w.-]", "_", name)[:50]
    identity = text_digest(repr((run_identity(content, recipe), os.getuid())))
    return root / f"{safe_name}-{recipe.bits:g}bit-{identity[:16]}"
