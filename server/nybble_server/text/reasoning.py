"""The tags between which models write their reasoning."""

import re
from dataclasses import KW_ONLY, dataclass

_TAG = re.compile(r"(<[^<>]+>)")


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    """The pair of tags around a model's reasoning."""

    opener: str
    closer: str
    _: KW_ONLY
    is_implied: bool = False  # an answer begins as reasoning, even if the prompt does not end with the opener
    is_channel: bool = False  # the tags are never text, so they are read even where reasoning is switched off
    has_switch: bool = True  # its templates read `enable_thinking`
    after_closer: str = ""  # the markup that must come next
    sign: str = ""  # what a template is recognised by, if the closer is too common for that

    @property
    def markers(self) -> list[str]:
        """The parts of the tags that a tokenizer may have as tokens."""
        return [*split_markup(self.opener), self.closer]

    def are_in(self, template_source: str) -> bool:
        """Whether a chat template mentions them."""
        signs = [self.sign] if self.sign else [self.opener, self.closer]
        return any(sign in template_source for sign in signs)


THINK = ReasoningTags("<think>", "</think>")
THOUGHT = ReasoningTags("<|channel>thought\n", "<channel|>", is_channel=True)
ANALYSIS = ReasoningTags(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    is_channel=True,
    has_switch=False,
    after_closer="<|start|>assistant",
    sign="<|channel|>final",
)

# By their names for --reasoning-parser. `auto` takes the first that is not implied and that the template mentions.
REASONING_TAGS = {
    "deepseek_r1": ReasoningTags("<think>", "</think>", is_implied=True),
    "openai_gptoss": ANALYSIS,
    "gemma4": THOUGHT,
    "qwen3": THINK,
    "glm45": THINK,
    "glm47": THINK,
    "deepseek_v3": THINK,
    "kimi_k2": THINK,
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
}


def detect_reasoning_tags(template_source: str) -> ReasoningTags | None:
    """The tags that a chat template mentions, if any."""
    for tags in REASONING_TAGS.values():
        if not tags.is_implied and tags.are_in(template_source):
            return tags
    return None


def split_markup(markup: str) -> list[str]:
    """Each tag in angle brackets, and each stretch of text between them."""
    return [piece for piece in _TAG.split(markup) if piece]
