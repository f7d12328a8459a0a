"""Decides whether a model is to embed text or to generate it, from its files and the flags."""

import logging

from msgspec.structs import replace

from nybble_model.architecture.embedder import Embedder, is_base_model
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.storage.embedder_files import is_embedder, read_embedder
from nybble_server.config import EngineConfig
from nybble_server.config.pooling import PoolerOverrides

log = logging.getLogger(__name__)


def choose_embedder(checkpoint: Checkpoint, config: EngineConfig) -> Embedder | None:
    """How the model is to embed text, or None if it is to generate."""
    overrides = config.pooling.pooler_config
    if not _is_to_embed(checkpoint, config):
        if overrides is not None:
            raise NybbleError("--pooler-config has no use for a model that generates text.", "Add --runner pooling.")
        return None
    if config.speculative_config is not None:
        raise NybbleError("--speculative-config has no use for a model that embeds text.", "Leave it out.")

    embedder = read_embedder(checkpoint.folder, checkpoint.config, checkpoint.spec.hidden_size)
    if overrides is not None:
        embedder = _overridden(embedder, overrides)
    if config.max_model_len is not None:
        embedder = replace(embedder, max_tokens=None)
    log.info(
        "The model embeds text, in %d dimensions. Pooling: %s, %s.",
        embedder.default_dimensions or embedder.width,
        " and ".join(embedder.modes),
        "normalized" if embedder.normalize else "not normalized",
    )
    return embedder


def _is_to_embed(checkpoint: Checkpoint, config: EngineConfig) -> bool:
    asked = config.pooling
    if asked.runner == "generate":
        if is_base_model(checkpoint.config):
            cause = "The model has no language-model head, so it does not generate text."
            raise NybbleError(cause, "Leave out --runner generate to embed with it, or use a causal language model.")
        return False
    if asked.convert == "embed" or is_embedder(checkpoint.folder, checkpoint.config):
        return True
    if asked.runner == "pooling" and asked.convert == "none":
        raise NybbleError("The model's files state no pooling, and --convert is none.", "Use --convert embed.")
    return asked.runner == "pooling"


def _overridden(embedder: Embedder, overrides: PoolerOverrides) -> Embedder:
    if overrides.mode is not None:
        if len(embedder.modes) > 1 and embedder.modules:
            cause = f"The model's modules take the vectors of {len(embedder.modes)} kinds of pooling, and not of one."
            raise NybbleError(cause, "Leave pooling_type out of --pooler-config.")
        embedder = replace(embedder, modes=(overrides.mode,))
    if overrides.normalize is not None:
        embedder = replace(embedder, normalize=overrides.normalize)
    if overrides.dimensions is not None:
        remedy = embedder.dimensions_fault(overrides.dimensions)
        if remedy is not None:
            raise NybbleError(f"--pooler-config's dimensions cannot be {overrides.dimensions}.", remedy)
        embedder = replace(embedder, default_dimensions=overrides.dimensions)
    return embedder
