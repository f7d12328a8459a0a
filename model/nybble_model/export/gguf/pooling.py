"""The metadata that makes a GGUF file an embedder. Of sentence-transformers' settings, it holds only the pooling."""

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.export.gguf.hyperparameters import USE_ANOTHER_FORMAT
from nybble_model.storage.embedder_files import GGUF_MODES, is_embedder, read_embedder

_POOLING_TYPES = {mode: pooling_type for pooling_type, mode in GGUF_MODES.items()}

LOST_SETTINGS_NOTE = "A GGUF file holds no prompts and no length limit for embeddings, and its readers normalize them."


def describe_pooling(checkpoint: Checkpoint) -> dict[str, int]:
    """By key, after the architecture's name. Raises NybbleError if the file would embed a text in another way."""
    if not is_embedder(checkpoint.folder, checkpoint.config):
        return {}
    embedder = read_embedder(checkpoint.folder, checkpoint.config, checkpoint.spec.hidden_size)
    modes = embedder.modes
    obstacles = {
        f"the pooling {' and '.join(modes)}": len(modes) > 1 or modes[0] not in _POOLING_TYPES,
        "modules after its pooling": bool(embedder.modules),
        "include_prompt = False": not embedder.include_prompt and modes != ("lasttoken",),
        "a default prompt": bool(embedder.prompts.get(embedder.default_prompt_name or "")),
        "a chat template around its texts": embedder.chat is not None,
        "do_lower_case": embedder.lowercases,
        "truncate_dim": embedder.truncate_dim is not None,
    }
    for setting, is_present in obstacles.items():
        if is_present:
            raise NybbleError(f"GGUF cannot hold an embedder with {setting}.", USE_ANOTHER_FORMAT)
    return {"pooling_type": _POOLING_TYPES[modes[0]]}
