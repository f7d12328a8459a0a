"""The ways in which models mark their reasoning and write tool calls, and which of them a template uses."""

import re
from dataclasses import dataclass
from typing import Literal

from nybble_model.errors import check_choice
from nybble_model.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class CallStyle:
    """Calls are written `marker before CALL after closer`, and CALL is {"name": ..., `arguments_key`: ...}."""

    name: Literal["hermes", "llama3_json", "mistral"]
    marker: str
    before: str = ""
    after: str = ""
    closer: str = ""
    between: str = ""
    arguments_key: str = "arguments"
    is_list: bool = False  # all the calls follow one marker
    is_bare: bool = False  # an answer that begins with a call needs no marker
    name_end: str = ""  # if set, CALL is the bare name, this, and the arguments

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.marker, self.closer, self.name_end, self.name_end and CALL_ID) if marker]

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """The text of these names and JSON arguments."""
        bodies = [self.head(name) + self.name_end + arguments + self.tail for name, arguments in calls]
        opening, closing = ("" if self.is_bare else self.marker) + self.before, self.after + self.closer
        if self.is_list:
            return opening + self.between.join(bodies) + closing
        return self.between.join(opening + body + closing for body in bodies)

    def head(self, name: str) -> str:
        return name if self.name_end else f'{{"name": "{name}", "{self.arguments_key}": '

    @property
    def tail(self) -> str:
        return "" if self.name_end else "}"


CALL_ID = "[CALL_ID]"  # some Mistral models write an id of their own between the name and the arguments

HERMES = CallStyle(name="hermes", marker="<tool_call>", before="\n", after="\n", closer="</tool_call>", between="\n")
LLAMA3 = CallStyle(
    name="llama3_json", marker="<|python_tag|>", between="; ", arguments_key="parameters", is_list=True, is_bare=True
)
MISTRAL = CallStyle(name="mistral", marker="[TOOL_CALLS]", before="[", after="]", between=", ", is_list=True)
MISTRAL_ARGS = CallStyle(name="mistral", marker="[TOOL_CALLS]", name_end="[ARGS]")  # from their 2506 models on


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    opener: str
    closer: str
    is_implied: bool = False  # an answer begins as reasoning, even if the prompt does not end with the opener


THINK = ReasoningTags("<think>", "</think>")

_CALL_STYLES = {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": MISTRAL, "none": None}
_THINK_STYLES = {
    "deepseek_r1": ReasoningTags("<think>", "</think>", is_implied=True),
    "qwen3": THINK,
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "none": None,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Conventions:
    calls: CallStyle | None
    think: ReasoningTags | None
    template_takes_tools: bool  # if it does not, we describe the tools in the first message

    def __str__(self) -> str:
        calls = f"Tool calls are read as {self.calls.name}" if self.calls else "Tool calls can only be forced"
        described = "" if self.template_takes_tools else ", with the tools in the first message: the template has none"
        return f"{calls}{described}." + (f" Reasoning ends at {self.think.closer}." if self.think else "")


def check_parser_names(tool_call_parser: str, reasoning_parser: str) -> None:
    check_choice("--tool-call-parser", tool_call_parser, ["auto", *_CALL_STYLES])
    check_choice("--reasoning-parser", reasoning_parser, ["auto", *_THINK_STYLES])


def choose_conventions(tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> Conventions:
    source = tokenizer.template.source(with_tools=True) if tokenizer.template else ""
    takes_tools = re.search(r"\{[{%](?:(?![%}]\}).)*\btools\b", source, re.DOTALL) is not None
    calls = _detect_calls(source, takes_tools) if tool_call_parser == "auto" else _CALL_STYLES[tool_call_parser]
    if calls is MISTRAL and MISTRAL_ARGS.name_end in source:
        calls = MISTRAL_ARGS
    if reasoning_parser == "auto":
        styles = (THINK, _THINK_STYLES["mistral"])
        think = next((style for style in styles if style and (style.opener in source or style.closer in source)), None)
    else:
        think = _THINK_STYLES[reasoning_parser]
    return Conventions(calls=calls, think=think, template_takes_tools=takes_tools)


def _detect_calls(source: str, takes_tools: bool) -> CallStyle | None:
    if MISTRAL.marker in source:
        return MISTRAL
    if HERMES.marker in source:  # others borrow the tag, and fill it with XML
        return None if "<function=" in source or "<arg_key>" in source else HERMES
    if LLAMA3.marker in source or (takes_tools and "<|start_header_id|>" in source):
        return LLAMA3
    return None if takes_tools else HERMES
