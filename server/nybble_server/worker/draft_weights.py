"""Opens the weights that --speculative-config names."""

from pathlib import Path

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_server.config import SpeculativeConfig


def open_drafter(checkpoint: Checkpoint, config: SpeculativeConfig | None) -> Checkpoint | None:
    """The draft model, or the head of `checkpoint`. None if prompt lookup drafts alone. No weight is read yet."""
    if config is None or config.method == "ngram":
        return None
    if config.model is not None:
        return Checkpoint(Path(config.model), quiet=True)
    head = checkpoint.open_draft_head()
    if head is not None:
        return head
    spec = checkpoint.layout.draft_head
    if spec is None:
        cause = f"This {checkpoint.config['model_type']} model has no multi-token-prediction head."
        raise NybbleError(cause, "Give --speculative-config a draft model, or leave it out.")
    raise NybbleError(
        f"The weights in {checkpoint.folder} lack the multi-token-prediction head, such as {spec.projection}.",
        "transformers drops it on saving. Start from the published files, or leave out --speculative-config.",
    )
