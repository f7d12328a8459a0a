"""The answers of gpt-oss, in OpenAI's harmony format. The prompt ends with `<|start|>assistant`, and messages follow:

<|channel|>analysis<|message|>I need the weather.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Bern"}<|call|>

A message with a recipient is a call, on whichever channel. Otherwise `analysis` is reasoning, and `commentary` and
`final` are text. `<|call|>` ends the turn, as `<|return|>` does after text, so the model makes one call at a time.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.answer_parts import AnswerBuilder
from nybble_server.text.conversation import REASONING_FIELDS, EarlierCall, Json, Message
from nybble_server.text.cursor import Sink, TextCursor, Waits
from nybble_server.text.dialects import history
from nybble_server.text.dialects.base import FramedDialect, TemplateTraits
from nybble_server.text.grammars import GrammarBuilder
from nybble_server.text.reasoning import ANALYSIS

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_CALL = "<|call|>"
_RETURN = "<|return|>"
_ENDINGS = [_END, _CALL, _RETURN]
_TO = "to="
_NAMESPACE = "functions."
_ROLE = "assistant"
_FINAL = f"{_CHANNEL}final{_MESSAGE}"

_RECIPIENT = re.compile(r"[^\s<]*")
_RECIPIENTS = re.compile(rf"{_TO}({_RECIPIENT.pattern})")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
_NO_TOOLS = ("", _ROLE, "user", "all")  # recipients of ordinary messages
_HEADER_WORDS = re.compile(rf"^\s*{_ROLE}|<\|channel\|>\s*(?:analysis|commentary|final)?|<\|\w+\|>")
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}


class Harmony(FramedDialect):
    """Messages on channels. `is_in_message`: the prompt has opened the final one."""

    name = "openai"
    opener = _TO
    markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDINGS)
    end_tokens = (_CALL, _RETURN)
    reasoning_tags = ANALYSIS
    example = f"{_CHANNEL}commentary {_TO}{_NAMESPACE}its_name{_MESSAGE}{{its arguments, in JSON}}{_CALL}"

    def __init__(self, *, is_in_message: bool = False) -> None:
        self._is_in_message = is_in_message

    def detect(self, template: TemplateTraits) -> bool:
        return ANALYSIS.are_in(template.source)

    def after_prompt(self, prompt: str, *, is_continued: bool) -> "Harmony":
        return Harmony(is_in_message=is_continued or prompt.endswith(_FINAL))

    @property
    def starts_in_text(self) -> bool:
        return self._is_in_message

    def parse_answer(
        self, cursor: TextCursor, answer: AnswerBuilder, *, splits_reasoning: bool, is_enforced: bool
    ) -> Waits[None]:
        paragraphs = _Paragraphs(answer, splits_reasoning=splits_reasoning)
        header: str | None  # as much as has been read of the next one
        if self._is_in_message and is_enforced:  # the text goes on to the end, unless a call comes in its place
            header = "" if (yield from cursor.skip(_END)) else _FINAL
        elif self._is_in_message:
            header = _FINAL
        else:
            header = yield from _parse_opening(cursor, answer)
        while header is not None:
            num_calls_before = answer.num_calls
            header, has_body = yield from self._parse_header(cursor, answer, header)
            channel = _CHANNEL_NAME.findall(header)[:1]
            is_for_a_tool = has_body and any(name not in _NO_TOOLS for name in _RECIPIENTS.findall(header))
            sink = paragraphs.begin(is_reasoning=is_for_a_tool or channel == ["analysis"])
            if answer.num_calls > num_calls_before:
                header = yield from _copy_body(cursor, _drop)
            elif not has_body:  # the model forgot to end the header, so its text is in there
                if not cursor.has_run_out:
                    sink(_HEADER_WORDS.sub("", header).strip())
                header = "" if (yield from cursor.peek()) else None
            elif is_enforced and channel == ["final"]:  # a marker in it is part of a value
                header = yield from cursor.copy_until([], sink)
            else:
                header = yield from _copy_body(cursor, sink)

    def _parse_header(self, cursor: TextCursor, answer: AnswerBuilder, header: str) -> Waits[tuple[str, bool]]:
        """Read the rest of a header, and the call if it is that of one. Return it, and whether a body follows."""
        pieces = [header]
        num_calls_before = answer.num_calls
        marker = _MESSAGE if header.endswith(_MESSAGE) else _TO
        while marker == _TO and answer.num_calls == num_calls_before:
            marker = (yield from cursor.copy_until([_TO, _MESSAGE, *_ENDINGS], pieces.append)) or ""
            if marker == _TO:
                cursor.begin_tentative(_TO)
                yield from self.parse(cursor, answer, is_marked=True)
                pieces.append(cursor.end_tentative())
        return "".join(pieces), marker == _MESSAGE

    def parse(self, cursor: TextCursor, answer: AnswerBuilder, *, is_marked: bool) -> Waits[None]:
        recipient = yield from cursor.read(_RECIPIENT)
        name = recipient.removeprefix(_NAMESPACE)
        if not answer.tools or not name or recipient in _NO_TOOLS:
            return
        if (yield from cursor.skip_through([_MESSAGE])) is None:
            return
        answer.begin_call(name)
        yield from cursor.read_space()
        if (yield from cursor.peek()) == "{":
            yield from cursor.copy_json(answer.add_arguments)
        else:  # such as a custom tool's plain text
            text = yield from cursor.read_before(_ENDINGS)
            answer.add_arguments(text or ("" if cursor.has_run_out else "{}"))
        cursor.commit()

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        return self._call_rule(grammar, tools, channel="")

    def calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        call = self._message_of_call(grammar, tools)
        return f"{grammar.exactly(_END, _START, _ROLE)} {call}" if self._is_in_message else call

    def text_rule(self, grammar: GrammarBuilder, text: str) -> str:
        if self._is_in_message:
            return text
        return f"{grammar.exactly(_CHANNEL, 'final')} {_content_type(grammar)} {grammar.exactly(_MESSAGE)} ({text})"

    def text_or_calls_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        text = self.text_rule(grammar, grammar.free_text())
        call = self._message_of_call(grammar, tools)
        rest_of_message = f"{grammar.text_through(_END)} {grammar.exactly(_START, _ROLE)}"
        if self._is_in_message:
            return f"({text} | {rest_of_message} {call})"
        preamble = f"{grammar.exactly(_CHANNEL, 'commentary', _MESSAGE)} {rest_of_message}"
        return f"({preamble})? ({text} | {call})"

    def _message_of_call(self, grammar: GrammarBuilder, tools: Mapping[str, str]) -> str:
        """The model names the channel first, and its templates the recipient, so it may write either."""
        channel = f'{grammar.exactly(_CHANNEL)} ("commentary" | "analysis")'
        to = grammar.exactly(f" {_TO}")
        channel_first = f"{channel} {to} {self.rule_after_opener(grammar, tools, several=False)}"
        return grammar.one_of([channel_first, f"{to} {self._call_rule(grammar, tools, channel=channel)}"])

    def _call_rule(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, channel: str) -> str:
        rest = grammar.define(f"{channel} {_content_type(grammar)} {grammar.exactly(_MESSAGE)}")
        return grammar.one_of([f"{grammar.exactly(_NAMESPACE + name)} {rest} {rule}" for name, rule in tools.items()])

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        messages = []
        for call in calls:
            header = f"{_CHANNEL}commentary {_TO}{_NAMESPACE}{call.name} {_CONSTRAIN}json"
            messages.append(f"{header}{_MESSAGE}{json.dumps(call.arguments, ensure_ascii=False)}{_CALL}")
        return f"{_START}{_ROLE}".join(messages)

    def fit_to_template(self, messages: list[Message]) -> list[Message]:
        """Its templates show only a turn's first call, and take any result for that of the latest call."""
        fitted = []
        for turn, results in history.with_results(messages):
            if turn.role == _ROLE:
                turn = _with_quotations_split(turn)
            if not turn.tool_calls:
                fitted.append(turn)
                continue
            first = history.text_as_reasoning(turn)  # they refuse a call with both
            for index, (call, own) in enumerate(zip(turn.tool_calls, _by_call(turn, results), strict=True)):
                calling = first if index == 0 else Message(role=turn.role, content="")
                fitted += [replace(calling, tool_calls=[call]), *own]
        return fitted

    def fit_variables(self, variables: Json) -> Json:
        """The model knows three efforts. It has no switch, so the lowest goes with reasoning that is off."""
        effort = "none" if variables.get("enable_thinking") is False else variables.get("reasoning_effort")
        if effort is None:
            return variables
        if str(effort) not in _EFFORTS:
            cause = f"reasoning_effort cannot be {str(effort)[:100]!r} for this model."
            raise RequestError(cause, f"Use one of: {', '.join(_EFFORTS)}.", "reasoning_effort")
        return variables | {"reasoning_effort": _EFFORTS[effort]}


class _Paragraphs:
    """Adds the bodies of messages to an answer, with an empty line between two that go to the same place."""

    def __init__(self, answer: AnswerBuilder, *, splits_reasoning: bool) -> None:
        self._answer = answer
        self._splits_reasoning = splits_reasoning
        self._used: set[Sink] = set()

    def begin(self, *, is_reasoning: bool) -> Sink:
        """The sink of the next body."""
        add = self._answer.add_reasoning if is_reasoning and self._splits_reasoning else self._answer.add_text
        gap = "\n\n" if add in self._used else ""

        def sink(text: str) -> None:
            nonlocal gap
            if text:
                add(gap + text)
                gap = ""
                self._used.add(add)

        return sink


def _drop(text: str) -> None:
    """A sink that keeps nothing."""


def _parse_opening(cursor: TextCursor, answer: AnswerBuilder) -> Waits[str]:
    """Read the beginning of the first header, and return it. An answer that has none is the final message."""
    space = yield from cursor.read_space()
    for marker in (_CHANNEL, _START, _CONSTRAIN, _MESSAGE, _TO):
        if (yield from cursor.comes_next(marker)) or cursor.is_cut_within(marker):
            return ""
    if not cursor.has_run_out:
        answer.add_text(space)
    return _FINAL


def _copy_body(cursor: TextCursor, sink: Sink) -> Waits[str | None]:
    """Copy the rest of a message. Return what has been read of the next header, or None if the answer ends.

    The model may quote a marker, so an ending counts only if a header follows it, or nothing.
    """
    while True:
        marker = yield from cursor.copy_until([*_ENDINGS, _START + _ROLE, _FINAL], sink)
        if marker not in _ENDINGS:
            return marker
        space = yield from cursor.read_space()
        if not (yield from cursor.peek()):
            return None
        for opener in (_START, _CHANNEL):
            if (yield from cursor.comes_next(opener)) or cursor.is_cut_within(opener):
                return ""
        sink(f"{marker}{space}")


def _content_type(grammar: GrammarBuilder) -> str:
    return f'(" json" | " code" | " "? {grammar.exactly(_CONSTRAIN, "json")})?'


def _by_call(turn: Message, results: list[Message]) -> list[list[Message]]:
    """The results of each of a turn's calls. Where the ids do not tell, they are in the order of the calls."""
    places = {call.id: index for index, call in enumerate(turn.tool_calls)}
    if len(places) < len(turn.tool_calls):
        places = {}
    grouped: list[list[Message]] = [[] for _ in turn.tool_calls]
    for index, result in enumerate(results):
        grouped[places.get(str(result.tool_call_id), min(index, len(grouped) - 1))].append(result)
    return grouped


def _with_quotations_split(turn: Message) -> Message:
    """The templates refuse a turn that quotes a header, so a space is put into it.

    The model does not see the space: a prompt with such a quotation is made from the masked rendering, in which
    nothing is found here.
    """

    def split(text: Any) -> Any:
        return text.replace(_MESSAGE, f" {_MESSAGE}") if isinstance(text, str) else text

    thoughts = {name: split(turn.extras[name]) for name in REASONING_FIELDS if name in turn.extras}
    return replace(turn, content=split(turn.content), extras=turn.extras | thoughts)
