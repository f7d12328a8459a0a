"""/v1/responses and /v1/messages through the official SDKs, whose own types check every reply."""

import json

import anthropic
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble_server.api.protocols import messages as messages_api
from nybble_server.api.protocols import responses as responses_api
from tests.processes import request
from tests.server.api.scripted import scripted

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
EVERYTHING = f"<think>Hm.</think>One moment.\n{CALL}\n{CALL}"
HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
TOOL = {"name": "weather", "input_schema": CITY}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3", api_key="secret") as model:
        yield model


def post(model, path, body):
    return request(model.url + path, json.dumps(body).encode(), {"x-api-key": "secret"})


def events_of(model, path, body):
    _, data = post(model, path, body | {"stream": True})
    frames = [frame.split("\n") for frame in data.decode().removesuffix("\n\n").split("\n\n")]
    events = [json.loads(line.removeprefix("data: ")) for _, line in frames]
    assert [line for line, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def without_repeats(names):
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def chat_prompt(model, first_id, second_id):
    """What the conversation of both round trips gives as an ordinary chat."""
    function = {"name": "weather", "arguments": '{"city": "Zürich"}'}
    calls = [{"id": id_, "type": "function", "function": function} for id_ in (first_id, second_id)]
    turns = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "reasoning": "Hm.", "content": "One moment.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "warm"} for call in calls),
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    model.openai.chat.completions.create(model="m", messages=turns, tools=tools)
    return model.prompt


def test_a_response_goes_there_and_back(model):
    model.say(EVERYTHING)
    ask = {"model": "m", "instructions": "Be brief", "tools": [FUNCTION]}
    whole = model.openai.responses.create(**ask, input="Hello")
    openai.types.responses.Response.model_validate(whole.to_dict())
    with model.openai.responses.stream(**ask, input=HELLO) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": "Zürich"})] * 2
        usage = response.usage
        assert (usage.input_tokens, usage.output_tokens) == (
            len(model.request.prompt),
            len(model.tokenizer.encode(EVERYTHING)) + 1,
        )
        assert usage.output_tokens_details.reasoning_tokens == len(model.tokenizer.encode("<think>Hm.</think>"))

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "warm"} for call in calls]
    model.openai.responses.create(**ask, input=[*HELLO, *streamed.output, *results])
    assert model.prompt == chat_prompt(model, *(call.call_id for call in calls))


def test_response_events_come_in_order(model):
    model.say(f"Wait.{CALL}")
    events = events_of(model, "/v1/responses", {"input": "Hello", "tools": [FUNCTION]})
    pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert " ".join(without_repeats([event["type"].removeprefix("response.") for event in events])) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.done content_part.done "
        "output_item.done output_item.added function_call_arguments.delta function_call_arguments.done "
        "output_item.done completed"
    )
    last = events_of(model, "/v1/responses", {"input": "Hello", "max_output_tokens": 2})[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )


def test_a_response_can_be_forced_and_parsed_but_not_stored(model):
    model.say('{"city": "Bern"}')
    assert model.openai.responses.parse(model="m", input="Hello", text_format=Place).output_parsed == Place(city="Bern")
    assert model.allows('{"city": "Bern"}') and not model.allows("{}")
    model.openai.responses.create(
        model="m", input="Hello", tools=[FUNCTION], tool_choice={"type": "function", "name": "weather"}
    )
    assert model.allows(CALL) and not model.allows("Hello")
    for field in (
        {"previous_response_id": "resp_1"},
        {"context_management": [{"type": "compaction"}]},
        {"background": True},
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            model.openai.responses.create(model="m", input="Hello", **field)
        assert [refusal.value.param] == list(field)


def test_a_message_goes_there_and_back(model):
    model.say(EVERYTHING)
    ask = {"model": "m", "system": [{"type": "text", "text": "Be brief"}], "tools": [TOOL]}
    whole = model.anthropic.messages.create(**ask, messages=HELLO, max_tokens=999)
    anthropic.types.Message.model_validate(whole.to_dict())
    with model.anthropic.messages.stream(**ask, messages=HELLO, max_tokens=999) as stream:
        streamed = stream.get_final_message()
    counted = model.anthropic.messages.count_tokens(**ask, messages=HELLO).input_tokens
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "One moment.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Zürich"})] * 2
        assert message.usage.input_tokens == counted == len(model.request.prompt)
        assert message.usage.output_tokens == len(model.tokenizer.encode(EVERYTHING)) + 1

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "warm"} for call in calls]
    turns = [*HELLO, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": results}]
    model.anthropic.messages.create(**ask, messages=turns, max_tokens=999)
    assert model.prompt == chat_prompt(model, *(call.id for call in calls))


def test_message_events_come_in_order(model):
    model.say("One two")
    events = events_of(model, "/v1/messages", {"messages": HELLO, "max_tokens": 99})
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert " ".join(without_repeats([event["type"] for event in events])) == (
        "message_start content_block_start content_block_delta content_block_stop message_delta message_stop"
    )


def test_a_message_names_why_it_ended_and_follows_its_options(model):
    def create(**fields):
        return model.anthropic.messages.create(**{"model": "m", "messages": HELLO, "max_tokens": 999} | fields)

    model.say("One two")
    stopped = create(stop_sequences=[" tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", " tw")
    assert (create().stop_reason, create(max_tokens=1).stop_reason) == ("end_turn", "max_tokens")
    create(messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert model.prompt.endswith("assistant\nIt is")
    create(thinking={"type": "disabled"}, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert model.prompt.endswith("</think>\n\n") and model.allows('{"city": "Bern"}')
    create()
    assert model.prompt.endswith("assistant\n")
    create(tools=[TOOL], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert model.allows(CALL) and not model.allows(f"{CALL}\n{CALL}")
    model.say(CALL.replace('"Zürich"', "Zürich"))
    assert create(tools=[TOOL]).content[0].input == {"INVALID_JSON": '{"city": Zürich}'}


def test_each_sdk_raises_its_own_errors(model):
    ask = {"model": "m", "messages": HELLO, "max_tokens": 99}
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        model.anthropic.with_options(api_key="wrong").messages.create(**ask)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match="'image'"):
        model.anthropic.messages.create(**ask | {"messages": [{"role": "user", "content": [{"type": "image"}]}]})

    model.say("One", ending="error", pause_s=0.1)
    with pytest.raises(anthropic.APIStatusError, match="finite"):
        list(model.anthropic.messages.create(**ask, stream=True))
    with pytest.raises(openai.APIError, match="finite"):
        list(model.openai.responses.create(model="m", input="Hello", stream=True))


CHAT_CALL = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
SAMPLES = {
    "/v1/chat/completions": {
        "messages": [
            *HELLO,
            {"role": "assistant", "tool_calls": [CHAT_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "/v1/completions": {
        "prompt": "a",
        "structured_outputs": {"choice": ["a"], "regex": None, "json": None, "grammar": None},
    },
    "/v1/responses": {
        **dict.fromkeys(responses_api.ResponsesBody.model_fields),
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": []},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [FUNCTION],
        "text": {"format": {"type": "json_schema", "schema": CITY}},
    },
    "/v1/messages": {
        **dict.fromkeys([*messages_api.MessagesBody.model_fields, "temperature", "chat_template_kwargs"]),
        "max_tokens": 9,
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "thinking"}, {"type": "tool_use", "id": "1", "name": "a", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "tool", "name": "weather"},
        "output_config": {"format": {"type": "json_schema", "schema": CITY}},
    },
    "/tokenize": {"messages": HELLO, "prompt": "a", "return_token_strs": True, "continue_final_message": None},
    "/detokenize": {"tokens": [5]},
}
JUNK = [
    None,
    True,
    -1,
    10**30,
    0.5,
    float("nan"),
    "",
    "user",
    "assistant",
    '"\\/(\0',
    [],
    {},
    [[]],
    [{}],
    ["a"],
    {"type": {}},
]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize("path", SAMPLES)
@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_no_damage_to_a_request_gives_a_500(model, path, random):
    model.say("a")
    body = json.loads(json.dumps(SAMPLES[path]))
    for node, key in random.sample(list(places(body)), random.choice([0, 1, 1, 1, 2])):
        node[key] = random.choice(JUNK)
    status, data = post(model, path, body)
    assert status in ((200,) if body == SAMPLES[path] else (200, 400, 404)), data
