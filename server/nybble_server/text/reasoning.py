"""The tags between which models write their reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    """The pair of tags around a model's reasoning."""

    opener: str
    closer: str
    is_implied: bool = False  # an answer begins as reasoning, even if the prompt does not end with the opener


THINK = ReasoningTags("<think>", "</think>")

# By their names for --reasoning-parser. `auto` takes the first that is not implied and that the template mentions.
REASONING_TAGS = {
    "deepseek_r1": ReasoningTags("<think>", "</think>", is_implied=True),
    "qwen3": THINK,
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
}


def detect_reasoning_tags(template_source: str) -> ReasoningTags | None:
    """The tags that a chat template mentions, if any."""
    for tags in REASONING_TAGS.values():
        if not tags.is_implied and (tags.opener in template_source or tags.closer in template_source):
            return tags
    return None
