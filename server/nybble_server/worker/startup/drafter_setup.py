"""Checks a draft model against the model that it drafts for, and makes the engine's drafter."""

import logging

import tokenizers

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.drafting import num_state_slots
from nybble_server.config import EngineConfig
from nybble_server.engine.draft_cache import DrafterShape
from nybble_server.engine.draft_costs import CostMeter
from nybble_server.engine.drafts import Drafter, PromptLookup
from nybble_server.engine.model_drafter import ModelDrafter
from nybble_server.engine.plan import Workers
from nybble_server.engine.scheduler import Policy

log = logging.getLogger(__name__)


def check_draft_model(drafter: Checkpoint, tokenizer_json: str, *, verify: bool) -> None:
    """Refuse a draft model that numbers its tokens otherwise than the served tokenizer, or with `verify` a damaged one.

    Added tokens may differ, as they do between the sizes and the tunings of one model.
    """
    served = _ordinary_tokens(tokenizers.Tokenizer.from_str(tokenizer_json))
    drafted = _ordinary_tokens(drafter.source.tokenizer().backend)
    for token_id in sorted(served.keys() & drafted.keys()):
        if served[token_id] != drafted[token_id]:
            raise NybbleError(
                f"The draft model in {drafter.folder} has another vocabulary: its token {token_id} is "
                f"{drafted[token_id]!r}, and the served model's is {served[token_id]!r}.",
                "Use a draft model with the same tokenizer, such as a smaller one of the same family.",
            )
    if verify:
        drafter.verify_checksums()


def make_drafter(
    workers: Workers, policy: Policy, config: EngineConfig, checkpoint: Checkpoint, drafter: Checkpoint | None
) -> Drafter:
    """The `Drafter` for workers that have loaded `drafter`, if there is one."""
    if config.speculative_config is not None and config.speculative_config.sets_ngram_lengths:
        log.info("prompt_lookup_min and prompt_lookup_max change nothing: prompt lookup chooses its n-grams' lengths.")
    if drafter is None:
        return PromptLookup()
    limits = workers.limits
    # The drafter's cache lies in the blocks of the first group, so it ends where those begin to be given back.
    max_length = min(drafter.spec.max_position_embeddings, limits.pools[0].window or limits.max_model_len)
    is_head = drafter.is_draft_head
    shape = DrafterShape(is_head=is_head, max_length=max_length, num_state_slots=num_state_slots(drafter.spec))
    log.info(
        "Drafts come from %s, which takes %s, in sequences of up to %d tokens.",
        "the model's own head" if is_head else drafter.folder,
        format_bytes(sum(memory.draft_bytes for memory in workers.memory())),
        min(max_length, limits.max_model_len),
    )
    return ModelDrafter(workers.draft, shape, limits, CostMeter(policy.token_cost, drafter.nbytes / checkpoint.nbytes))


def _ordinary_tokens(tokenizer: tokenizers.Tokenizer) -> dict[int, str]:
    added = tokenizer.get_added_tokens_decoder()
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    return {token_id: token for token, token_id in vocabulary.items() if token_id not in added}
