"""Loads a model and checks it, giving an engine that is ready to serve."""

import logging
from pathlib import Path

import torch

from nybble_model.checkpoint import Checkpoint
from nybble_model.devices import make_backend
from nybble_model.errors import NybbleError, first_line, format_bytes
from nybble_model.host import release_freed_memory
from nybble_server.config import EngineConfig
from nybble_server.engine.core import Engine
from nybble_server.engine.messages import Ready
from nybble_server.engine.probe import COARSE_TOLERANCE, FINE_TOLERANCE, replay_probe
from nybble_server.worker.worker import Worker

log = logging.getLogger(__name__)


def start_engine(folder: Path, config: EngineConfig) -> tuple[Engine, Ready]:
    checkpoint = Checkpoint(folder)
    ops = make_backend(config.compute, checkpoint)
    try:
        worker = Worker(ops, checkpoint, config)
    except (torch.OutOfMemoryError, MemoryError) as error:
        cause = f"The model does not fit: {ops.device} ran out of memory while loading ({first_line(error)})."
        raise NybbleError(cause, "Use fewer bits, or lower --gpu-memory-utilization or --max-model-len.") from None
    engine, limits = Engine(worker), worker.limits
    rounds_inputs = ops.int8_activations and checkpoint.format != "dense"

    if checkpoint.manifest and config.verify:
        checkpoint.verify_checksums()
        tolerance = COARSE_TOLERANCE if rounds_inputs or ops.kv_dtype == torch.bfloat16 else FINE_TOLERANCE
        difference = replay_probe(engine, checkpoint.manifest.probe, tolerance)
        log.info("Checksums match, and the probe is within %.3f (limit %s).", difference, tolerance)
    release_freed_memory()

    own_length = limits.max_model_len == checkpoint.spec.max_position_embeddings
    log.info(
        "Weights take %s. The context is %d tokens (%s), and the KV cache has room for %d.",
        format_bytes(worker.memory()[0].weights_bytes),
        limits.max_model_len,
        "as asked" if config.max_model_len else "the model's own" if own_length else "the longest that fits",
        limits.num_blocks * limits.block_size,
    )
    labels = {
        "backend": ops.name,
        "hardware": ops.detail,
        "format": checkpoint.format,
        "activations": "int8" if rounds_inputs else str(ops.dtype).removeprefix("torch."),
    }
    return engine, Ready(limits=limits, vocab_size=checkpoint.spec.vocab_size, labels=labels)
