"""Tool calls and reasoning in a chat, through the OpenAI client."""

import json

import openai
import pytest

from tests.server.api.scripted import scripted

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
BOTH = [("weather", {"city": "Zürich"}), ("time", {})]
WEATHER, TIME = '{"name": "weather", "arguments": {"city": "Zürich"}}', '{"name": "time", "arguments": {}}'
WRITTEN = {  # one call, and what adds a second to it
    "qwen3": (
        f"<tool_call>\n{WEATHER}\n</tool_call>",
        f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>",
    ),
    "llama3": (WEATHER.replace("arguments", "parameters"), f"{WEATHER}; {TIME}".replace("arguments", "parameters")),
    "mistral": (f"[TOOL_CALLS][{WEATHER}]", f"[TOOL_CALLS][{WEATHER}, {TIME}]"),
    "mistral_args": (one := '[TOOL_CALLS]weather[ARGS]{"city": "Zürich"}', one + "[TOOL_CALLS]time[ARGS]{}"),
}


@pytest.fixture(
    scope="module",
    params=["qwen3 added", "qwen3 text", "llama3 special", "mistral special", "mistral_args special"],
)
def family(request, tmp_path_factory):
    template, markers = request.param.split()
    with scripted(tmp_path_factory.mktemp("family"), template, markers) as model:
        yield model, *WRITTEN[template]


def answer(model, **fields):
    """The choice, after checking that the SDK joins the stream to the same."""
    whole = model.openai.chat.completions.create(**ASK | fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in model.openai.chat.completions.create(**ASK | fields, stream=True):
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot.choices[0]

    def essence(choice):
        calls = [(c.type, len(c.id), c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        thoughts = [getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content")]
        return choice.finish_reason, choice.message.role, choice.message.content or None, thoughts, calls

    assert essence(joined) == essence(whole)
    return whole


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_parallel_calls_and_their_results_go_there_and_back(family):
    model, _, two = family
    model.say(two)
    choice = answer(model, tools=TOOLS)
    assert (calls_of(choice), choice.message.content, choice.finish_reason) == (BOTH, None, "tool_calls")
    assert model.request.params.grammar is None and json.dumps(CITY) in model.prompt
    assert calls_of(answer(model, tools=TOOLS, parallel_tool_calls=False)) == BOTH[:1]

    first, second = choice.message.tool_calls
    assert first.id != second.id
    second.id = "an id from another server"
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result {call.function.name}"} for call in (first, second)
    ]
    model.say("It is warm.")
    final = answer(model, tools=TOOLS, messages=[*ASK["messages"], choice.message, *results])
    assert (final.message.content, final.message.tool_calls, final.finish_reason) == ("It is warm.", None, "stop")
    assert '{"city": "Zürich"}' in model.prompt and "result time" in model.prompt  # decoded, and not a quoted string


def test_a_forced_call_allows_the_convention_and_nothing_else(family):
    model, one, two = family
    model.say(one)
    assert answer(model, tools=TOOLS, tool_choice="required").finish_reason == "tool_calls"
    wrong = [
        "",
        "Hello",
        one + " ",
        one.replace("city", "town"),
        one.replace("weather", "other"),
        one.replace('"Zürich"', "1"),
    ]
    assert model.allows(one) and model.allows(two) and not any(map(model.allows, wrong))

    choice = answer(model, tools=TOOLS, tool_choice=TOOLS[0])
    assert (calls_of(choice), choice.finish_reason) == (BOTH[:1], "stop")
    assert model.allows(one) and not model.allows(two)


def test_strict_tools_and_a_format_leave_the_choice_to_the_model(family):
    model, one, two = family
    model.say(one)
    strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert calls_of(answer(model, tools=strict)) == BOTH[:1]
    assert model.allows("Hello") and model.allows(two) and not model.allows(one.replace("city", "town"))

    assert calls_of(answer(model, tools=TOOLS, response_format={"type": "json_object"})) == BOTH[:1]
    assert (
        model.allows(one) and model.allows('{"a": 1}') and model.allows('{"name":"we"}') and not model.allows("Hello")
    )
    model.say('{"a": 1}')
    assert answer(model, tools=TOOLS, response_format={"type": "json_object"}).message.content == '{"a": 1}'


def test_a_cut_call_ends_with_length_and_none_offers_no_tools(family):
    model, one, _ = family
    model.say(one)
    cut = answer(model, tools=TOOLS, max_tokens=len(model.tokenizer.encode(one.partition("rich")[0])))
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == ("length", '{"city": "Zü')
    assert not answer(model, tools=TOOLS, tool_choice="none").message.tool_calls and "weather" not in model.prompt


@pytest.mark.parametrize("markers", ["special", "text"])
def test_reasoning_that_the_prompt_opens(tmp_path, markers):
    with scripted(tmp_path, "r1", markers) as model:
        model.say("Hm, é.</think>Yes.")
        message = answer(model).message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm, é.", "Hm, é.", "Yes.")
        cut = answer(model, max_tokens=1).message
        assert cut.content is None and "Hm".startswith(cut.reasoning)
        assert not hasattr(answer(model, extra_body={"include_reasoning": False}).message, "reasoning")
        answer(model, response_format={"type": "json_object"})
        assert model.allows("Hm.</think>\n\n{}") and not model.allows("{}") and not model.allows("Hm.</think>No")


def test_reasoning_that_the_model_opens_or_the_request_switches_off(tmp_path):
    with scripted(tmp_path, "qwen3") as model:
        model.say(f"<think>Hm.</think>\n\n{WRITTEN['qwen3'][0]}")
        choice = answer(model, tools=TOOLS, tool_choice="required")
        assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("Hm.", None, BOTH[:1])
        assert model.allows(f"<think>Hm.</think>\n\n{WRITTEN['qwen3'][0]}")
        answer(model, messages=[*ASK["messages"], {"role": "assistant", "content": "A", "reasoning": "B"}])
        assert "<think>B</think>A" in model.prompt

        model.say("{}")
        for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
            assert answer(model, response_format={"type": "json_object"}, extra_body=off).message.content == "{}"
            assert model.prompt.endswith("</think>\n\n") and not model.allows("<think>Hm.</think>{}")


def test_the_flags_overrule_the_template(tmp_path):
    with scripted(tmp_path, "qwen3", tool_call_parser="mistral", reasoning_parser="deepseek_r1") as model:
        model.say(f"Hm.</think>{WRITTEN['mistral'][0]}")
        choice = answer(model, tools=TOOLS)
        assert (choice.message.reasoning, calls_of(choice)) == ("Hm.", BOTH[:1])


def test_a_template_without_tools_is_told_of_them_in_text(tmp_path):
    with scripted(tmp_path, "r1", reasoning_parser="none") as model:
        model.say(two := WRITTEN["qwen3"][1])
        choice = answer(model, tools=TOOLS)
        assert calls_of(choice) == BOTH and "weather(city: string)" in model.prompt
        assert model.allows("Hello") and model.allows(f"<tool_call>{WEATHER}</tool_call>") and model.allows(two)
        assert not model.allows(two.replace("weather", "invented"))
        assert not model.allows(two.replace("city", "town"))
        results = [{"role": "tool", "tool_call_id": call.id, "content": "5"} for call in choice.message.tool_calls]
        answer(model, messages=[*ASK["messages"], choice.message, *results])
        listed = 'weather({"city": "Zürich"}) returned: 5\ntime({}) returned: 5'
        assert f"user\nHello\n\nResults so far:\n{listed}<|end|>" in model.prompt
        for parallel in (None, True):
            answer(model, tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel)
            assert model.allows(WRITTEN["qwen3"][0]) and model.allows(two) == bool(parallel)
            assert model.allows(f"<tool_call>[{WEATHER}]</tool_call>")


def test_an_unknown_convention_is_refused_unless_the_call_is_forced(tmp_path):
    with scripted(tmp_path, "xml") as model:
        model.say(WRITTEN["qwen3"][0])
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
            answer(model, tools=TOOLS)
        assert calls_of(answer(model, tools=TOOLS, tool_choice="required")) == BOTH[:1]
