"""Reasoning and tool calls, split from the text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble_server.text.answer_parser import AnswerParser, AnswerSyntax
from nybble_server.text.conversation import EarlierCall
from nybble_server.text.dialects import DIALECTS
from nybble_server.text.dialects.hermes import Hermes
from nybble_server.text.dialects.llama3_json import Llama3Json
from nybble_server.text.dialects.mistral_args import MistralArgs
from nybble_server.text.dialects.mistral_list import MistralList
from nybble_server.text.reasoning import THINK

HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS = Hermes(), Llama3Json(), MistralList(), MistralArgs()
TOOLS = {"f": {}, "g": {}}
F = '{"name": "f", "arguments": {"a": 1}}'
CALL = [("call", "f"), ("arguments", '{"a": 1}')]
EMPTY_CALL = [("call", "f"), ("arguments", "{}")]


def parse(pieces, dialect, tools=TOOLS, is_cut=False, **options):
    parser, joined = AnswerParser(AnswerSyntax(dialect=dialect, tools=tools, **options)), []
    for kind, text in [part for piece in pieces for part in parser.feed(piece)] + parser.feed(
        "", final=True, is_cut=is_cut
    ):
        if kind != "call" and joined and joined[-1][0] == kind:
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


def split(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("dialect", "text", "expected"),
    [
        (
            HERMES,
            f"Wait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{F}</tool_call>\n",
            [("text", "Wait."), *CALL * 2],
        ),
        (HERMES, f"<tool_call>{F}</tool_call> Done.", [*CALL, ("text", " Done.")]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', CALL),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', CALL),
        (HERMES, f"<tool_call>{F[:-1]}\n</tool_call>", CALL),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', EMPTY_CALL),
        (HERMES, '<tool_call>{"name": "f", "arguments": null}</tool_call>', EMPTY_CALL),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', [("call", "f"), ("arguments", '{"a')]),
        (HERMES, "Write <tool_call> and </tool_call>. <tool_c", None),
        (HERMES, '<tool_call>{"name": "\\ud800"}', None),
        (HERMES, f"<tool_call>{F}\n</tool_", CALL),
        (HERMES, f"<tool_call>[{F}, {F}]</tool_call></tool_call>", CALL * 2),
        (HERMES, "<tool_call>[]</tool_call>Hello", [("text", "Hello")]),
        (HERMES, f"Wait. <tool_response>\n[{F}]\n</tool_response>", [("text", "Wait."), *CALL]),
        (HERMES, f"<tools><tool_call>{F}</tool_call></tools>", CALL),
        (HERMES, f"{F}</tool_call>", CALL),
        (HERMES, f"```json\n[{F},\n {F}]\n``` Done.", [*CALL * 2, ("text", "Done.")]),
        (HERMES, f'Let me see.\n\n{{"type": "function", "function": {F}}}\n', [("text", "Let me see."), *CALL]),
        (HERMES, f"You would write\n```\n{F}\n```\nto call it.", None),
        (HERMES, '{"name": "Ada", "arguments": {}}\n[1, 2]\n```python\nf()\n```\n', None),
        (HERMES, '<tools>{"name": "f", "description": "", "parameters": {}}</tools>', None),
        (HERMES, "<tool_response>5</tool_response>", None),
        (MISTRAL, f"[{F}]", CALL),
        (MISTRAL, f"Wait.\n[TOOL_CALLS][{F}]", [("text", "Wait."), *CALL]),
        (LLAMA3, f"<function_call>{F}</function_call>", CALL),
        (LLAMA3, '<|python_tag|>{"name": "f", "parameters": {"a": 1}}', CALL),
        (LLAMA3, f' {F}; {{"type": "function", "name": "f", "parameters": {{"a": 1}}}}', CALL * 2),
        (LLAMA3, '{"name": "Ada", "parameters": {}}', None),
        (LLAMA3, '{"name": "f", "age": 3} is JSON', None),
        (LLAMA3, f"For example {F}", None),
        (MISTRAL, f'[TOOL_CALLS] [{F}, {F[:-1]}, "id": "abcdefghi"}}]', CALL * 2),
        (MISTRAL_ARGS, '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}', CALL * 2),
        (MISTRAL_ARGS, "[TOOL_CALLS] is a token ", None),
    ],
)
def test_calls_as_models_write_them(dialect, text, expected):
    assert parse([text], dialect=dialect) == parse(text, dialect=dialect) == (expected or [("text", text)])


@pytest.mark.parametrize(
    ("starts_in_reasoning", "text", "expected"),
    [
        (False, "<think>a</think>b", [("reasoning", "a"), ("text", "b")]),
        (False, " b <think>a</think>", [("text", " b <think>a</think>")]),
        (False, "<think>a</thi", [("reasoning", "a</thi")]),
        (True, " a</think>b</think>c", [("reasoning", " a"), ("text", "bc")]),
        (True, f"a<tool_call>{F}</tool_call>", [("reasoning", f"a<tool_call>{F}</tool_call>"), *CALL]),
        (True, "<think>a<think></think>b", [("reasoning", "a"), ("text", "b")]),
        (True, f"<tool_call>{F}</think>\n\n<tool_call>{F}", [("reasoning", f"<tool_call>{F}"), *CALL]),
    ],
)
def test_reasoning(starts_in_reasoning, text, expected):
    assert parse(text, reasoning_tags=THINK, starts_in_reasoning=starts_in_reasoning, dialect=HERMES) == expected


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_markup_is_left_wherever_the_tokens_run_out(dialect):
    calls = dialect.spell([EarlierCall(id="", name="f", arguments={"a": 1})] * 2)
    before = dialect.opener if dialect.unmarked_start else "Wait.\n"
    written = f"<think>Hm.</think>{before}{calls}"
    wholes = {"reasoning": "Hm.", "text": "Wait.", "call": "f", "arguments": '{"a": 1}'}
    for end in range(len(written)):
        for kind, text in parse(written[:end], dialect, is_cut=True, reasoning_tags=THINK):
            assert (wholes[kind] + "\n").startswith(text), written[:end]


def test_a_strict_tool_is_called_only_through_its_grammar():
    assert parse([F], HERMES, strict_tools={"f"}) == [("text", F)]


@pytest.mark.parametrize("arguments", ['{"input": "a\\nb"}', '{"code": "a\nb"}', '{"input": "a\\nb', '"a\\nb"'])
def test_a_custom_tool_gets_plain_text(arguments):
    parts = parse(f'<tool_call>{{"name": "f", "arguments": {arguments}', HERMES, custom_tools={"f"})
    assert parts == [("call", "f"), ("arguments", "a\nb")]


def test_tags_inside_enforced_json_are_part_of_it():
    answer = json.dumps({"a": f"</think><tool_call>{F}"})
    parts = parse(f"<think>a</think>\n\n{answer}", reasoning_tags=THINK, dialect=HERMES, is_enforced=True)
    assert parts == [("reasoning", "a"), ("text", answer)]


def test_text_and_arguments_go_out_as_they_come():
    parser = AnswerParser(AnswerSyntax(dialect=HERMES, tools=TOOLS))
    pieces = ["a <to", 'ol_call>{"name": "f",', ' "arguments": {"a', '": 1']
    assert [parser.feed(piece) for piece in pieces] == [
        [("text", "a")],
        [("call", "f")],
        [("arguments", '{"a')],
        [("arguments", '": 1')],
    ]


WORDS = [
    *(marker for dialect in DIALECTS for marker in dialect.markers),
    *(
        "<think>",
        "</think>",
        "<t",
        "<tool_response>",
        "```",
        "</",
        F,
        '{"name": "f"',
        '"name":',
        '"f"',
        '"arguments":',
        ', "parameters": ',
        "null",
    ),
    *'{}[]",:;\\< \nfé',
]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join), st.sampled_from(DIALECTS), st.data())
def test_any_split_of_any_text_parses_as_the_whole_does(text, dialect, data):
    flags = {name: data.draw(st.booleans()) for name in ("starts_in_reasoning", "is_enforced", "is_cut")}
    tools, tags = data.draw(st.sampled_from([TOOLS, TOOLS, TOOLS, {}])), data.draw(st.sampled_from([THINK, None]))
    options = {"dialect": dialect, "tools": tools, "reasoning_tags": tags, **flags}
    whole = parse([text], **options)
    assert parse(split(text, data), **options) == parse(text, **options) == whole
    if tags is None and not flags["is_cut"] and all(kind == "text" for kind, _ in whole):
        assert "".join(piece for _, piece in whole) == text  # what is not a call is not lost


STRINGS = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner), max_leaves=4
)
CALLS = st.lists(
    st.tuples(st.sampled_from("fg"), st.dictionaries(STRINGS, VALUES, max_size=2)),
    min_size=1,
    max_size=3,
)


@given(CALLS, st.sampled_from(DIALECTS), st.sampled_from([None, 1]), st.data())
def test_any_calls_come_back_as_they_were_written(calls, dialect, max_calls, data):
    spelled = dialect.spell([EarlierCall(id="", name=name, arguments=arguments) for name, arguments in calls])
    parts = parse(split(f"<think>a</think>\n{spelled}", data), dialect, reasoning_tags=THINK, max_calls=max_calls)
    expected = []
    for name, arguments in calls[:max_calls]:
        expected += [("call", name), ("arguments", json.dumps(arguments, ensure_ascii=False))]
    assert parts == [("reasoning", "a"), *expected]
