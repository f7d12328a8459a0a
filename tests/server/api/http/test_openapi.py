"""/openapi.json tells the truth: real requests, replies and stream events of every route are checked against it."""

import copy
import json

import jsonschema
import openapi_spec_validator
import pytest

from tests.processes import request
from tests.server.api.protocols.test_translations import CALL, CITY, FUNCTION, HELLO, SAMPLES, TOOL
from tests.server.api.scripted import scripted

KEY = {"x-api-key": "secret"}
EVERYTHING = f"<think>Hm.</think>One é.\n{CALL}"
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
DETAILS = {"n": 2, "return_token_ids": True}
GENERATING = {
    "/v1/completions": [
        {"prompt": "a"},
        {"prompt": [[5, 6]], "echo": True, "logprobs": 2, **DETAILS},
        {"prompt": ["a"], "stop": "One", "max_tokens": 99},
    ],
    "/v1/chat/completions": [
        {"messages": HELLO, "tools": CHAT_TOOLS},
        {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "max_tokens": 9, **DETAILS},
        {"messages": HELLO, "stop": ["One"]},
        {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "weather"}}]},
    ],
    "/v1/responses": [
        {"input": "a", "tools": [FUNCTION], "metadata": {"a": "b"}, "reasoning": {"effort": "low"}},
        {"input": HELLO, "max_output_tokens": 5, "instructions": "a"},
        {"input": "a", "tools": [FUNCTION], "tool_choice": FUNCTION},
        {"input": "a", "tools": [{"type": "custom", "name": "weather"}]},
    ],
    "/v1/messages": [
        {"messages": HELLO, "max_tokens": 999, "tools": [TOOL]},
        {"messages": HELLO, "max_tokens": 5, "thinking": {"type": "adaptive", "display": "omitted"}},
        {"messages": HELLO, "max_tokens": 999, "stop_sequences": ["One"]},
    ],
}
COMPUTING = {
    "/v1/messages/count_tokens": [{"messages": HELLO, "tools": [TOOL]}],
    "/tokenize": [{"prompt": "a"}, {"messages": HELLO, "return_token_strs": True}],
    "/detokenize": [{"tokens": [5, 6]}],
}
JSON_GETS = ["/livez", "/readyz", "/health", "/ping", "/v1/models", "/v1/models/{name}", "/tokenizer_info", "/version"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3", api_key="secret") as model:
        yield model


@pytest.fixture(scope="module")
def document(model):
    status, data = request(f"{model.url}/openapi.json")
    assert status == 200
    return json.loads(data)


class Operation:
    """The schemas of one route. Those of replies are closed here, so that an undocumented field fails."""

    def __init__(self, document, path):
        (self.spec,) = document["paths"][path].values()
        self._components = document["components"]
        self._closed = copy.deepcopy(self._components)
        for schema in self._closed["schemas"].values():
            schema.setdefault("additionalProperties", False)

    def accepts(self, body):
        schema = self.spec["requestBody"]["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": self._components}).is_valid(body)

    def reply_schema(self, status, media_type="application/json"):
        return self.spec["responses"]["200" if status == 200 else f"{status // 100}XX"]["content"][media_type]["schema"]

    def check(self, value, schema):
        assert schema, "an empty schema takes anything"
        jsonschema.Draft202012Validator(schema | {"components": self._closed}).validate(value)

    def check_reply(self, status, data):
        self.check(json.loads(data), self.reply_schema(status))
        return status


def post(model, path, body):
    return request(model.url + path, json.dumps(body).encode(), KEY)


def test_the_document_is_valid_and_lists_every_route(document):
    openapi_spec_validator.validate(document)
    assert set(document["paths"]) == {*GENERATING, *COMPUTING, *JSON_GETS, "/v1/embeddings", "/metrics"}
    assert "HTTPValidationError" not in document["components"]["schemas"]  # FastAPI's 422, which we never send


@pytest.mark.parametrize("path", [*GENERATING, *COMPUTING])
def test_requests_replies_and_errors_match_their_schemas(model, document, path):
    operation = Operation(document, path)
    examples = operation.spec["requestBody"]["content"]["application/json"]["schema"]["examples"]
    with_nulls = [SAMPLES[path]] if path in SAMPLES else []
    model.say(EVERYTHING)
    for body in [*(GENERATING | COMPUTING)[path], *examples, *with_nulls]:
        assert operation.accepts(body)
        assert operation.check_reply(*post(model, path, body)) == 200
    assert not operation.accepts({})
    assert operation.check_reply(*post(model, path, {})) == 400
    assert operation.check_reply(*request(model.url + path, b"{}")) == 401
    if path in GENERATING:
        model.say("a", ending="error")
        assert operation.check_reply(*post(model, path, GENERATING[path][0])) == 500


@pytest.mark.parametrize("path", GENERATING)
def test_every_event_matches_the_schema_and_every_documented_kind_occurs(model, document, path):
    def stream(body):
        status, data = post(model, path, body | {"stream": True})
        assert status == 200
        lines = [line.removeprefix(b"data: ") for line in data.splitlines() if line.startswith(b"data: ")]
        return [json.loads(line) for line in lines if line != b"[DONE]"]

    model.say(EVERYTHING)
    events = [event for body in GENERATING[path] for event in stream(body)]
    model.say("a")
    for usage in ("include_usage", "continuous_usage_stats"):
        events += stream(GENERATING[path][0] | {"stream_options": {usage: True}})
    model.say("a", ending="error", pause_s=0.05)
    events += stream(GENERATING[path][0])

    operation = Operation(document, path)
    schema = operation.reply_schema(200, "text/event-stream")
    for event in events:
        operation.check(event, schema)
    for kind in schema["anyOf"]:
        validator = jsonschema.Draft202012Validator(kind | {"components": document["components"]})
        assert any(validator.is_valid(event) for event in events), kind


def test_the_other_routes_match_their_schemas(model, document):
    for path in JSON_GETS:
        assert Operation(document, path).check_reply(*request(model.url + path.format(name="m"), headers=KEY)) == 200
    assert (
        Operation(document, "/v1/models/{name}").check_reply(*request(f"{model.url}/v1/models/x", headers=KEY)) == 404
    )
    assert list(Operation(document, "/metrics").spec["responses"]["200"]["content"]) == ["text/plain"]


def test_a_route_is_marked_as_locked_exactly_if_it_needs_the_key(model, document):
    for path in document["paths"]:
        needs_key = request(model.url + path.format(name="m"))[0] == 401
        assert ("security" in Operation(document, path).spec) == needs_key, path


@pytest.mark.parametrize(
    ("path", "schema", "body"),
    [
        ("/v1/completions", "CompletionBody", {"prompt": "a"}),
        ("/v1/chat/completions", "ChatBody", {"messages": HELLO, "logprobs": True, "max_tokens": 1}),
        ("/v1/responses", "ResponsesBody", {"input": "a"}),
    ],
)
def test_the_stated_ranges_are_those_that_the_server_takes(model, document, path, schema, body):
    model.say("")
    fields = document["components"]["schemas"][schema]["properties"]
    ranges = {}
    for name, field in fields.items():
        for alternative in [field, *field.get("anyOf", [])]:
            if "maximum" in alternative:
                ranges[name] = alternative["minimum"], alternative["maximum"]
    assert "temperature" in ranges
    for name, (low, high) in ranges.items():
        is_whole = any(alternative["type"] == "integer" for alternative in fields[name]["anyOf"])
        step = 1 if is_whole else 1e-4
        if is_whole:
            low, high = int(low), int(high)
        statuses = [post(model, path, body | {name: value})[0] for value in (low - step, low, high, high + step)]
        assert statuses == [400, 200, 200, 400], name
