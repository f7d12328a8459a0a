"""Reasoning and tool calls, split from the text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble_server.text.answer_parser import AnswerParser, AnswerSyntax
from nybble_server.text.conversation import EarlierCall
from nybble_server.text.dialects import DIALECTS
from nybble_server.text.dialects.deepseek_v3 import DeepSeekV3
from nybble_server.text.dialects.deepseek_v31 import DeepSeekV31
from nybble_server.text.dialects.gemma4 import Gemma4
from nybble_server.text.dialects.glm import Glm47
from nybble_server.text.dialects.harmony import Harmony
from nybble_server.text.dialects.hermes import Hermes
from nybble_server.text.dialects.kimi_k2 import KimiK2
from nybble_server.text.dialects.lfm2 import Lfm2
from nybble_server.text.dialects.llama3_json import Llama3Json
from nybble_server.text.dialects.mistral_args import MistralArgs
from nybble_server.text.dialects.mistral_list import MistralList
from nybble_server.text.dialects.qwen_xml import QwenXml
from nybble_server.text.reasoning import ANALYSIS, THINK, THOUGHT
from nybble_server.text.schema_cases import type_of

HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS = Hermes(), Llama3Json(), MistralList(), MistralArgs()
GEMMA, GLM, QWEN, LFM2, HARMONY = Gemma4(), Glm47(), QwenXml(), Lfm2(), Harmony()
V3, V31, KIMI = DeepSeekV3(), DeepSeekV31(), KimiK2()
V3_START, KIMI_START = V3.opener + V3.call_opener, f"{KIMI.opener}\n{KIMI.call_opener}"
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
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


def called(arguments):
    return [("call", "f"), ("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments))]


def reasoning_of(dialect, text):
    """The tags that go with a dialect, and the text between them."""
    tags = {"gemma4": THOUGHT, "openai": ANALYSIS}.get(dialect.name, THINK)
    return tags, f"{tags.opener}{text}{tags.closer}{tags.after_closer}"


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
        (GEMMA, "Wait.<|tool_call>call:f{ a : 1, }<tool_call|> Done.", [("text", "Wait."), *CALL, ("text", " Done.")]),
        (GEMMA, '<|tool_call>call:f{"a": "b", c:New York,d:None}', called({"a": "b", "c": "New York", "d": None})),
        (GEMMA, '<|tool_call>call:f{a:<|"|>\\n"}<tool_call|><|"|>}', called({"a": '\\n"}<tool_call|>'})),
        (GEMMA, "<|tool_call>call:f{a:[1}<tool_call|>", called('{"a": [1')),
        (GEMMA, "<|tool_call>call:f{a:" + "[" * 2000, called('{"a": ' + "[" * 64)),
        (GEMMA, "<|tool_call> opens a call.", None),
        (GLM, "<tool_call>f\n<arg_key>a</arg_key> <arg_value>1</arg_value>", CALL),
        (GLM, "<tool_call>f</tool_call> Done.", [*EMPTY_CALL, ("text", " Done.")]),
        (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>b c", called('{"a": "b c')),
        (GLM, "<tool_call>f<arg_key>a</arg_key>1</tool_call>", called("{")),
        (GLM, "Write <tool_call> and </tool_call>, or <tool_call>f and so on.", None),
        (QWEN, "<tool_call><function=f><parameter=a>1</parameter></tool_call>", CALL),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\n\nb\n\n</parameter>", called({"a": "\nb\n"})),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\nTrue\n</parameter>\n</function>", called({"a": True})),
        (QWEN, f"<tool_call>{F}</tool_call>", CALL),
        (LFM2, "<|tool_call_start|>[f(a=1), f()]<|tool_call_end|>Wait.", [*CALL, *EMPTY_CALL, ("text", "Wait.")]),
        (
            LFM2,
            "<|tool_call_start|>f(a='it's', b=(None, {'c': True}))",
            called({"a": "it's", "b": [None, {"c": True}]}),
        ),
        (LFM2, "<|tool_call_start|>[f(a='\\x01\\'\\d')]", called({"a": "\x01'\\d"})),
        (LFM2, "<|tool_call_start|>[f(1)]<|tool_call_end|>", called("{")),
        (LFM2, f"<|tool_call_start|>[{F}]<|tool_call_end|>", CALL),
        (V3, V3_START + 'function<｜tool▁sep｜>f\n{"a": 1}<｜tool▁call▁end｜> Done.', [*CALL, ("text", " Done.")]),
        (V3, V3_START + 'function<｜tool▁sep｜>f```\n{"a": "```"}```', called({"a": "```"})),
        (V3, V3_START + "function<｜tool▁sep｜>f\n```json\n```<｜tool▁call▁end｜>", EMPTY_CALL),
        (V3, V3_START + "f<｜tool▁sep｜>", None),
        (V31, V3_START + "f<｜tool▁sep｜><｜tool▁calls▁end｜>", EMPTY_CALL),
        (V31, V3_START + 'f<｜tool▁sep｜>{"a": 1<｜tool▁call▁end｜>', called('{"a": 1')),
        (V31, V3_START + " opens a call.", None),
        (KIMI, KIMI_START + ' functions.f:12 <|tool_call_argument_begin|> {"a": 1} <|tool_call_end|>', CALL),
        (KIMI, KIMI_START + "f<|tool_call_argument_begin|>{}", EMPTY_CALL),
        (KIMI, KIMI_START + "functions.a.b:1:0<|tool_call_argument_begin|>", [("call", "a.b:1"), ("arguments", "{}")]),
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


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"b": true}', '{"b": true}'),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, '["</arg_value>"]', ["</arg_value>"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({}, "7", 7),
        ({}, '"7"', '"7"'),
    ],
)
def test_an_unquoted_value_has_the_type_of_its_schema(schema, text, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["7", "8"]}}}}
    written = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert parse([written], GLM, tools) == parse(written, GLM, tools) == called({"a": value})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{FINAL}a<|return|>", [("text", "a")]),
        ("a <|channel|> b", [("text", "a <|channel|> b")]),
        ("<|channel|>final Hello there", [("text", "Hello there")]),
        (f"<|channel|>analysis<|message|>a <|end|> b{FINAL}c", [("reasoning", "a <|end|> b"), ("text", "c")]),
        (f"<|channel|>commentary to=assistant<|message|>a{NEXT}{FINAL}b", [("text", "a\n\nb")]),
        (f"<|channel|>commentary?{NEXT}<|channel|>analysis<|message|>a", [("text", "?"), ("reasoning", "a")]),
        ('<|channel|>analysis to=functions.f code<|message|>{"a": 1}<|call|>', CALL),
        ('<|channel|>commentary to=f<|channel|>commentary<|message|> {"a": 1}\n', CALL),
        (" to=functions.f<|channel|>commentary<|message|><|call|>", EMPTY_CALL),
        (" to=functions.f<|channel|>commentary<|message|>print(1)<|call|>", called("print(1)")),
    ],
)
def test_harmony_as_models_write_it(text, expected):
    assert parse([text], HARMONY, reasoning_tags=ANALYSIS) == parse(text, HARMONY, reasoning_tags=ANALYSIS) == expected


def test_harmony_without_tools_or_a_reasoning_parser_or_with_a_format():
    call = "<|channel|>commentary to=python<|message|>1 + 1"
    assert parse(call, HARMONY, {}, reasoning_tags=ANALYSIS) == [("reasoning", "1 + 1")]
    assert parse(f"{ANALYSIS.opener}a{NEXT}{FINAL}b", HARMONY, {}) == [("text", "a\n\nb")]
    value = json.dumps(NEXT + call)
    assert parse(FINAL + value, HARMONY, is_enforced=True) == [("text", value)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_markup_is_left_wherever_the_tokens_run_out(dialect):
    calls = dialect.spell([EarlierCall(id="", name="f", arguments={"a": 1, "b": "c d"})] * 2)
    before = dialect.opener if dialect.unmarked_start else "Wait.\n"
    if isinstance(dialect, Harmony):
        before = f"<|channel|>commentary<|message|>Wait.{NEXT}"
    tags, thought = reasoning_of(dialect, "Hm.")
    written = f"{thought}{before}{calls}"
    wholes = {"reasoning": "Hm.", "text": "Wait.", "call": "f", "arguments": '{"a": 1, "b": "c d"}'}
    for end in range(len(written)):
        for kind, text in parse(written[:end], dialect, is_cut=True, reasoning_tags=tags):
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


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_long_string_goes_out_as_it_comes(dialect):
    written = dialect.spell([EarlierCall(id="", name="f", arguments={"a": "one two three"})])
    tools = {"f": {"properties": {"a": {"type": ["string", "null"]}}}}
    parts = AnswerParser(AnswerSyntax(dialect=dialect, tools=tools)).feed(written.partition(" three")[0])
    assert parts == called('{"a": "one two')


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
    if (
        tags is None
        and not flags["is_cut"]
        and not isinstance(dialect, Harmony)
        and all(kind == "text" for kind, _ in whole)
    ):
        assert "".join(piece for _, piece in whole) == text  # what is not a call is not lost


@settings(max_examples=300)
@given(st.sampled_from([GEMMA, GLM, QWEN, LFM2, HARMONY, V3, V31, KIMI]), st.booleans(), st.data())
def test_any_split_of_a_damaged_answer_parses_as_the_whole_does(dialect, is_cut, data):
    tags, thought = reasoning_of(dialect, "a")
    text = thought + dialect.spell([EarlierCall(id="", name="f", arguments={"a": [1, {"b": None}], "c": "d\n"})] * 2)
    for _ in range(2):
        start = data.draw(st.integers(0, len(text)))
        word = data.draw(st.sampled_from(["", *dialect.markers, *"{}[](),:=\"'\\< \n"]))
        text = text[:start] + word + text[start + data.draw(st.sampled_from([0, 1, 5, 500])) :]
    options = {"dialect": dialect, "reasoning_tags": tags, "is_cut": is_cut}
    assert parse(split(text, data), **options) == parse(text, **options) == parse([text], **options)


STRINGS = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner), max_leaves=4
)
KEYS = st.text("aé_-. ", min_size=1, max_size=3).map(lambda key: f"k{key}k")
CALLS = st.lists(st.dictionaries(KEYS | STRINGS, VALUES, max_size=2), min_size=1, max_size=3)
# What a string cannot hold in the syntaxes that have no escapes. In those of elements, a key is a plain word too.
CLOSERS = {"gemma4": '<|"|>', "glm45": "</arg_value>", "glm47": "</arg_value>", "qwen3_coder": "</parameter>"}


def writable(value, dialect, is_argument=False):
    if isinstance(value, str):
        return value.replace(CLOSERS.get(dialect.name, ""), "")
    if isinstance(value, list):
        return [writable(item, dialect) for item in value]
    if not isinstance(value, dict):
        return value
    if is_argument and dialect.name in CLOSERS:
        value = {key: item for key, item in value.items() if key.startswith("k")}
    return {writable(key, dialect): writable(item, dialect) for key, item in value.items()}


@settings(max_examples=200)
@given(CALLS, st.sampled_from(DIALECTS), st.sampled_from([None, 1]), st.data())
def test_any_calls_come_back_as_they_were_written(calls, dialect, max_calls, data):
    calls = [(f"f{index}", writable(arguments, dialect, is_argument=True)) for index, arguments in enumerate(calls)]
    tools = {
        name: {"properties": {key: {"type": type_of(value)} for key, value in arguments.items()}}
        for name, arguments in calls
    }
    spelled = dialect.spell([EarlierCall(id="", name=name, arguments=arguments) for name, arguments in calls])
    tags, thought = reasoning_of(dialect, "a")
    parts = parse(split(f"{thought}\n{spelled}", data), dialect, tools, reasoning_tags=tags, max_calls=max_calls)
    expected = []
    for name, arguments in calls[:max_calls]:
        expected += [("call", name), ("arguments", json.dumps(arguments, ensure_ascii=False))]
    assert parts == [("reasoning", "a"), *expected]
