"""Chooses a model's tool-call dialect and reasoning tags, from its chat template or from the flags."""

import re
from dataclasses import dataclass

from nybble_model.errors import NybbleError, check_choice
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.dialects import DEFAULT_DIALECT, DIALECTS
from nybble_server.text.dialects.base import Dialect, FramedDialect, TemplateTraits
from nybble_server.text.reasoning import REASONING_TAGS, ReasoningTags, detect_reasoning_tags


@dataclass(frozen=True, slots=True, kw_only=True)
class Conventions:
    """How one model writes tool calls and marks its reasoning."""

    dialect: Dialect | None  # None: unknown, so calls can only be forced
    reasoning_tags: ReasoningTags | None
    template_reads_tools: bool  # if it does not, we describe the tools in the messages' text
    template_reads_documents: bool

    @property
    def written_dialect(self) -> Dialect:
        """The syntax of earlier calls and of forced ones, which there is even if the model's own is unknown."""
        return self.dialect or _dialect_that_frames(self.reasoning_tags) or DEFAULT_DIALECT

    @property
    def markers(self) -> list[str]:
        """The tags of its calls and its reasoning."""
        markers = list(self.written_dialect.markers)
        if self.reasoning_tags:
            markers += self.reasoning_tags.markers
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
    dialect_names = sorted({name for dialect in DIALECTS for name in (dialect.name, *dialect.aliases)})
    check_choice("--tool-call-parser", tool_call_parser, ["auto", *dialect_names, "none"])
    check_choice("--reasoning-parser", reasoning_parser, ["auto", *REASONING_TAGS, "none"])


def choose_conventions(tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> Conventions:
    """Resolve the two flags, whose names have been checked. `auto` goes by the chat template."""
    source = tokenizer.template.source(with_tools=True) if tokenizer.template else ""
    template = TemplateTraits(source=source, reads_tools=_reads(source, "tools"), added_tokens=tokenizer.added_ids)
    dialect = _choose_dialect(template, tool_call_parser)
    tags = _choose_reasoning_tags(template, dialect, reasoning_parser)
    _check_pair(dialect, tags)
    return Conventions(
        dialect=dialect,
        reasoning_tags=tags,
        template_reads_tools=template.reads_tools,
        template_reads_documents=_reads(source, "documents"),
    )


def _reads(source: str, variable: str) -> bool:
    """Whether a template has the word inside {{ }} or {% %}."""
    return re.search(rf"\{{[{{%](?:(?![%}}]\}}).)*\b{variable}\b", source, re.DOTALL) is not None


def _choose_dialect(template: TemplateTraits, parser_name: str) -> Dialect | None:
    if parser_name == "none":
        return None
    candidates = [dialect for dialect in DIALECTS if parser_name in ("auto", dialect.name, *dialect.aliases)]
    for dialect in candidates:
        if dialect.detect(template):
            return dialect
    if parser_name != "auto":
        named = [dialect for dialect in candidates if dialect.name == parser_name]
        return (named or candidates)[-1]  # of those that share a name, the most general
    return None if template.reads_tools else DEFAULT_DIALECT


def _choose_reasoning_tags(template: TemplateTraits, dialect: Dialect | None, parser_name: str) -> ReasoningTags | None:
    if parser_name == "none":
        return None
    if parser_name == "auto":
        return dialect.reasoning_tags if isinstance(dialect, FramedDialect) else detect_reasoning_tags(template.source)
    return REASONING_TAGS[parser_name]


def _dialect_that_frames(tags: ReasoningTags | None) -> FramedDialect | None:
    framed = [dialect for dialect in DIALECTS if isinstance(dialect, FramedDialect)]
    return next((dialect for dialect in framed if dialect.reasoning_tags == tags), None)


def _check_pair(dialect: Dialect | None, tags: ReasoningTags | None) -> None:
    """Refuse a syntax that frames the whole answer together with a part of another."""
    if dialect is None or tags is None:
        return
    own = dialect if isinstance(dialect, FramedDialect) else None
    if own is not _dialect_that_frames(tags):
        cause = f"Tool calls as {dialect.name} cannot be read together with reasoning after {tags.opener.strip()}."
        raise NybbleError(cause, "Leave out --tool-call-parser and --reasoning-parser, or set one of them to none.")
