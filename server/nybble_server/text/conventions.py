"""Chooses a model's tool-call dialect and reasoning tags, from its chat template or from the flags."""

import re
from dataclasses import dataclass

from nybble_model.errors import check_choice
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.dialects import DEFAULT_DIALECT, DIALECTS
from nybble_server.text.dialects.base import Dialect, TemplateTraits
from nybble_server.text.reasoning import REASONING_TAGS, ReasoningTags, detect_reasoning_tags


@dataclass(frozen=True, slots=True, kw_only=True)
class Conventions:
    """How one model writes tool calls and marks its reasoning."""

    dialect: Dialect | None  # None: unknown, so calls can only be forced
    reasoning_tags: ReasoningTags | None
    template_reads_tools: bool  # if it does not, we describe the tools in the messages' text
    template_reads_documents: bool

    @property
    def markers(self) -> list[str]:
        """The tags of its calls and its reasoning."""
        markers = list((self.dialect or DEFAULT_DIALECT).markers)
        if self.reasoning_tags:
            markers += [self.reasoning_tags.opener, self.reasoning_tags.closer]
        return markers

    def __str__(self) -> str:
        text = f"Tool calls are read as {self.dialect.name}" if self.dialect else "Tool calls can only be forced"
        if not self.template_reads_tools:
            text += ", with the tools in the messages' text: the template has none"
        if self.reasoning_tags:
            text += f". Reasoning ends at {self.reasoning_tags.closer}"
        return f"{text}."


def check_parser_names(tool_call_parser: str, reasoning_parser: str) -> None:
    """Refuse an unknown value of --tool-call-parser or --reasoning-parser."""
    dialect_names = sorted({dialect.name for dialect in DIALECTS})
    check_choice("--tool-call-parser", tool_call_parser, ["auto", *dialect_names, "none"])
    check_choice("--reasoning-parser", reasoning_parser, ["auto", *REASONING_TAGS, "none"])


def choose_conventions(tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> Conventions:
    """Resolve the two flags, whose names have been checked. `auto` goes by the chat template."""
    source = tokenizer.template.source(with_tools=True) if tokenizer.template else ""
    template = TemplateTraits(source=source, reads_tools=_reads(source, "tools"))
    return Conventions(
        dialect=_choose_dialect(template, tool_call_parser),
        reasoning_tags=_choose_reasoning_tags(template, reasoning_parser),
        template_reads_tools=template.reads_tools,
        template_reads_documents=_reads(source, "documents"),
    )


def _reads(source: str, variable: str) -> bool:
    """Whether a template has the word inside {{ }} or {% %}."""
    return re.search(rf"\{{[{{%](?:(?![%}}]\}}).)*\b{variable}\b", source, re.DOTALL) is not None


def _choose_dialect(template: TemplateTraits, parser_name: str) -> Dialect | None:
    if parser_name == "none":
        return None
    candidates = [dialect for dialect in DIALECTS if parser_name in ("auto", dialect.name)]
    for dialect in candidates:
        if dialect.detect(template):
            return dialect
    if parser_name != "auto":
        return candidates[-1]  # of those that share a name, the most general
    return None if template.reads_tools else DEFAULT_DIALECT


def _choose_reasoning_tags(template: TemplateTraits, parser_name: str) -> ReasoningTags | None:
    if parser_name == "none":
        return None
    if parser_name == "auto":
        return detect_reasoning_tags(template.source)
    return REASONING_TAGS[parser_name]
