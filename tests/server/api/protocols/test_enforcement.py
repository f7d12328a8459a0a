"""What the real engine enforces for agents: loose schemas, strict tools and the budget of reasoning."""

import json
import uuid

import anthropic
import jsonschema
import llguidance
import openai
import pytest

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine.grammar_trial import try_grammar
from nybble_server.text.grammars import from_schema
from tests.processes import serving
from tests.server.api.protocols.test_agents import call
from tests.server.api.scripted import TEMPLATES, scripted

HELLO = [{"role": "user", "content": "Hello"}]
LOOKAHEAD = {"type": "string", "pattern": "^(?!a)", "maxLength": 3}
UNIQUE = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 2}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def function(name, schema, strict):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


@pytest.fixture(scope="module")
def server(long, tmp_path_factory):
    """Its template opens the reasoning, which a random model never closes."""
    template = tmp_path_factory.mktemp("template") / "r1.jinja"
    template.write_text(TEMPLATES["r1"])
    with serving(long, "--chat-template", template, "--max-model-len", 2048) as server:
        yield server


def test_a_loose_schema_is_enforced_as_far_as_it_can_be(tiny):
    schema = record(
        id={"type": "string", "format": "uuid4"},
        file={"type": "string", "format": "path"},
        size={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        ratio={"type": "number", "minimum": 0, "maximum": 1.7e308},
        either={"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 3}]},
        word=LOOKAHEAD,
        code={"type": "string", "pattern": "^[a-c]+$"},
        picks=UNIQUE,
        map={"type": "object", "patternProperties": {"^(?!_)": {"type": "null"}}, "additionalProperties": False},
    )
    good = {"id": str(uuid.UUID(int=5, version=4)), "file": "/a", "size": -(10**18), "ratio": 0.5, "either": "abcd"}
    good |= {"word": "bcd", "code": "abc", "picks": [1, 2], "map": {"a": None}}
    jsonschema.validate(good, schema)
    grammar = try_grammar(f"start: {from_schema(schema, is_strict=False)}", 30, lambda: True)
    tokenizer = Tokenizer(tiny)
    vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), eos_token=tokenizer.eos_token_id)

    def allows(value):
        matcher, ids = llguidance.LLMatcher(vocabulary, grammar, log_level=0), tokenizer.encode(json.dumps(value))
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    assert allows(good)
    bad = {"id": "a", "file": 1, "size": 2**63, "ratio": -1, "either": 1, "word": "bcde", "code": "d", "picks": [3]}
    assert [name for name, value in bad.items() if allows(good | {name: value})] == []


def test_a_refusal_names_the_strict_tool_and_spares_the_loose_one(server):
    def ask(*tools, **fields):
        fields |= {"model": server.name, "messages": HELLO, "tools": tools, "reasoning_effort": "none"}
        return server.client.chat.completions.create(**fields, max_tokens=100, seed=0).choices[0]

    flag = function("flag", record(on={"type": "boolean"}), True)
    loose = function("loose", record(a=LOOKAHEAD, b=UNIQUE), False)
    assert ask(flag, loose).finish_reason
    (made,) = ask(flag, loose, tool_choice={"type": "function", "function": {"name": "loose"}}).message.tool_calls
    assert list(json.loads(made.function.arguments)) == ["a", "b"]
    for schema, keyword in ((UNIQUE, "uniqueItems"), (LOOKAHEAD, "look-around")):
        with pytest.raises(openai.BadRequestError, match=f"the tool picky.*{keyword}"):
            ask(flag, function("picky", record(a=schema), True))


def test_reasoning_ends_at_its_budget_and_no_tokens_only_fill_the_cache(server, tiny):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    letter = Tokenizer(tiny).encode("a")[0]

    def ask(thinking, **fields):
        fields = {"model": server.name, "messages": HELLO, "max_tokens": 40, "thinking": thinking} | fields
        return client.messages.create(**fields, extra_body={"logit_bias": {letter: 100}})

    assert [block.thinking for block in ask({"type": "adaptive"}).content] == ["a" * 40]
    thought, text = ask({"type": "enabled", "budget_tokens": 7}).content
    assert thought.thinking == "a" * 7 and set(text.text) == {"a"}
    for off in ("disabled", "between_tools"):
        assert [block.type for block in ask({"type": off}).content] == ["text"]

    long = [{"role": "user", "content": "Remember this. " * 20}]
    warmed = ask({"type": "adaptive"}, messages=long, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    usage = server.client.chat.completions.create(model=server.name, messages=long, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 32


@pytest.mark.parametrize("markers", ["special", "added", "text"])
def test_a_budget_leaves_the_rest_of_the_answer_free(tmp_path, markers):
    def allows(text):
        """Token by token, as the engine does, since only then are tokens counted."""
        matcher = llguidance.LLMatcher(vocabulary, model.request.params.grammar, log_level=0)
        for id_ in model.tokenizer.encode(text):
            if not matcher.compute_bitmask()[id_ // 8] >> id_ % 8 & 1:
                return False
            matcher.consume_token(id_)
        return matcher.is_accepting()

    with scripted(tmp_path, "qwen3", markers) as model:
        vocabulary = llguidance.LLTokenizer(model.tokenizer.to_json(), eos_token=model.tokenizer.eos_token_id)
        for strict in (False, True):
            tools = [
                function("flag", record(on={"type": "boolean"}), strict),
                function("loose", record(a=UNIQUE), False),
            ]
            extra_body = {"thinking_token_budget": 20}
            model.openai.chat.completions.create(model="m", messages=HELLO, tools=tools, extra_body=extra_body)
            long, calls = "Hm, é. " * 20, f"{call('flag', on=True)}\n{call('loose', b=1)}"
            assert (
                allows(long) and allows(f"<think>Hm.</think>\n\n{long}") and allows(f"<think>Hm.</think>{long}{calls}")
            )
            assert not allows(f"<think>{long}</think>Yes") and not allows(f" <think>{long}</think>{calls}")
            assert allows(call("flag", on=1)) != strict
