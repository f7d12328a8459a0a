"""The grammars of calls whose arguments are not JSON: what they allow is read back as arguments that fit the schema."""

import contextlib
import datetime
import json
import random
import re

import jsonschema
import llguidance
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine import json_schemas
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text import string_patterns
from nybble_server.text.conversation import EarlierCall, Tool
from nybble_server.text.dialects.gemma4 import Gemma4
from nybble_server.text.dialects.glm import Glm45, Glm47
from nybble_server.text.dialects.lfm2 import Lfm2
from nybble_server.text.dialects.qwen_xml import QwenXml
from nybble_server.text.grammars import GrammarBuilder
from tests.models import save_tokenizer
from tests.server.text.test_answer_parser import parse

DIALECTS = [Gemma4(), Glm45(), Glm47(), QwenXml(), Lfm2()]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def pet(kind, **properties):
    return record(kind={"const": kind}, **properties)


DEFINITIONS = {"tree": record(False, leaves={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2})}
# A schema, values that it allows, and values that it does not.
VALUES = [
    (STRING, ["", "5", "null", ' a\n"é" <b> {\\n\n'], []),
    ({"type": "integer", "minimum": 3, "maximum": 40}, [3, 40], [2, 41, 3.5, "a"]),
    ({"type": "number"}, [-1.5, 2], ["a", True]),
    ({"type": "boolean"}, [True, False], [1, None]),
    ({"type": ["string", "null"], "minLength": 6, "maxLength": 8}, [None, "éééééé"], ["abc", "a" * 9]),
    ({"enum": ["a", "ab", "1", 2, None]}, ["a", "ab", "1", 2, None], ["b", 3, True]),
    ({"type": "string", "pattern": r"^a/\d+$|z"}, ["a/12", "oze"], ["a/", "ba/1", "a/1b"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2024-02-30", "today"]),
    ({"anyOf": [STRING, {"type": "integer", "minimum": 5}, record(a=INTEGER)]}, ["a", 7, {"a": 1}], []),
    ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^\d+$"}]}, [1.5], ["a"]),
    ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 3}, [["a"], [*"abc"]], [[], [*"abcd"], [1]]),
    ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[], [1], [1, "a"]], [["a"], [1, "a", 2]]),
    (record(False, a=INTEGER, b=INTEGER), [{}, {"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "b"}]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"New York": 1, "é": 2}], [{"a": "b"}]),
    ({"oneOf": [pet("cat", z=INTEGER), pet("dog")]}, [{"kind": "cat", "z": 1}, {"kind": "dog"}], [{"kind": "cat"}]),
    ({"allOf": [{"type": "integer", "minimum": 1}, {"minimum": 2, "maximum": 3}]}, [2, 3], [1, 4]),
    ({"$ref": "#/$defs/tree"}, [{"leaves": [{}, {"leaves": []}]}], [{"leaves": [1]}]),
    ({"const": {"a": [1, "b"]}}, [{"a": [1, "b"]}], [{"a": [1]}]),
    ({}, ["a", 1, None, {"a": [True, "b"]}], []),
]
ENDINGS = ["\n</parameter>", "</arg_value>", '<|"|>', "</function>", "</tool_call>", *'"}]),:']


class Grammars:
    """Compiles the grammar of one call of the tool `f`, as the engine does."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self._vocabulary = llguidance.LLTokenizer(self.tokenizer.to_json(), eos_token=self.tokenizer.eos_token_id)

    def matcher(self, dialect, schema, strict=True):
        builder = GrammarBuilder(self.tokenizer)
        arguments = dialect.arguments_rule(builder, Tool(name="f", description="", parameters=schema, strict=strict))
        grammar = builder.finish(dialect.calls_rule(builder, {"f": arguments}, several=False))
        if llguidance.LLMatcher.validate_grammar(grammar):
            grammar = json_schemas.relax(grammar, llguidance.LLMatcher.validate_grammar)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, matcher, dialect, **arguments):
        ids = self.tokenizer.encode(dialect.spell([EarlierCall(id="", name="f", arguments=arguments)]))
        matcher = matcher.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def draw(self, matcher, rng):
        """What a model might write that knows nothing but how to end things. None if it goes on for long."""
        matcher, ids = matcher.deep_copy(), []
        endings = [self.tokenizer.encode(ending) for ending in ENDINGS]
        while not matcher.is_accepting():
            if len(ids) > 150:
                return None
            fitting = [ending for ending in endings if matcher.validate_tokens(ending) == len(ending)]
            if fitting and rng.random() < 0.4:
                step = rng.choice(fitting)
            else:
                mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                step = [int(rng.choice(np.flatnonzero(mask)))]
            assert matcher.consume_tokens(step), matcher.get_error()
            ids += step
        return self.tokenizer.decode(ids)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """With a tokenizer that has the markers as tokens, and with one that has not."""
    plain, special = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("special")
    save_tokenizer(plain)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(plain)
    markers = {marker for dialect in DIALECTS for marker in dialect.markers if not re.search("function|param", marker)}
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    tokenizer.save_pretrained(special)
    return {"special": Grammars(special), "plain": Grammars(plain)}


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_value_is_held_to_its_schema(kinds, kind, dialect):
    grammars, rng = kinds[kind], random.Random(0)
    num_drawn = 0
    for value_schema, good, bad in VALUES:
        schema = record(x=value_schema) | {"$defs": DEFINITIONS}
        validator = jsonschema.Draft202012Validator(schema)
        matcher = grammars.matcher(dialect, schema)
        assert [value for value in good + bad if grammars.allows(matcher, dialect, x=value)] == good, value_schema
        for value in good:
            text = dialect.spell([EarlierCall(id="", name="f", arguments={"x": value})])
            assert json.loads(parse([text], dialect, {"f": schema})[1][1]) == {"x": value}
        for text in filter(None, (grammars.draw(matcher, rng) for _ in range(3))):
            (_, name), (_, arguments) = parse([text], dialect, {"f": schema}, is_enforced=True)
            assert name == "f" and validator.is_valid(json.loads(arguments)), text
            num_drawn += 1
    assert num_drawn > 2 * len(VALUES)


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_arguments_are_required_optional_or_further_ones(kinds, dialect):
    grammars = kinds["special"]
    schema = record(False, a=INTEGER, b=INTEGER, bb=INTEGER) | {"required": ["b"]}
    tried = [{"b": 1}, {"a": 1, "b": 1}, {"b": 1, "bb": 1}, {"b": 1, "z": True}, {}, {"a": 1}, {"b": 1, "z": 1}]
    for others, num_allowed in (({}, 3), ({"additionalProperties": {"type": "boolean"}}, 4)):
        matcher = grammars.matcher(dialect, schema | others)
        assert [each for each in tried if grammars.allows(matcher, dialect, **each)] == tried[:num_allowed]
    matcher = grammars.matcher(dialect, {})
    assert grammars.allows(matcher, dialect) and not grammars.allows(matcher, dialect, a=1)


@pytest.mark.parametrize("dialect", [Gemma4(), Glm47(), QwenXml()], ids=lambda dialect: dialect.name)
def test_a_generous_max_length_is_within_the_lexer_s_limits(kinds, dialect):
    long = {"type": "string", "maxLength": 100_000}
    for value_schema in (long, long | {"pattern": "^[^@]+@"}, {"anyOf": [long, record(a=INTEGER)]}):
        matcher = kinds["plain"].matcher(dialect, record(x=value_schema))
        text = dialect.spell([EarlierCall(id="", name="f", arguments={"x": "a@b"})])
        for id_ in kinds["plain"].tokenizer.encode(text):
            assert matcher.compute_bitmask()[id_ // 8] >> id_ % 8 & 1, matcher.get_error()
            matcher.consume_token(id_)
        assert matcher.is_accepting()


def test_gemma_writes_its_keys_in_alphabetical_order(kinds):
    matcher = kinds["special"].matcher(Gemma4(), record(to=INTEGER, Cc=INTEGER, body=INTEGER))
    assert kinds["special"].allows(matcher, Gemma4(), body=1, Cc=2, to=3)


@pytest.mark.parametrize("dialect", [Gemma4(), Glm47()], ids=lambda dialect: dialect.name)
@pytest.mark.parametrize(
    ("value_schema", "value", "cause"),
    [
        ({"type": "string", "pattern": "^(?!a)", "maxLength": 3}, "a", "pattern"),
        ({"type": "string", "format": "path"}, "a", "format path"),
        ({"type": "string", "minLength": "long"}, "a", "minLength"),
        ({"type": "array", "uniqueItems": True}, [1, 1], "uniqueItems"),
        ({"type": "integer", "not": {"const": 1}}, 1, "not"),
        ({"oneOf": [STRING, {"type": "string", "maxLength": 3}]}, "a", "oneOf"),
        ({"$ref": "#/properties/x"}, 1, "references"),
        ({"$ref": "#/nowhere"}, 1, "nowhere"),
        ({"allOf": [{"anyOf": [INTEGER] * 9}] * 9}, 1, "combinations"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(kinds, dialect, value_schema, value, cause):
    grammars, schema = kinds["special"], record(x=value_schema)
    matcher = grammars.matcher(dialect, schema, strict=False)
    assert grammars.allows(matcher, dialect, x=value) and not grammars.allows(matcher, dialect)
    with pytest.raises((RequestError, json_schemas.SchemaError)) as refusal:
        grammars.matcher(dialect, schema)
    assert "the tool f" in str(refusal.value) and cause in str(refusal.value)


KEYWORDS = st.sampled_from(
    [
        *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "required", "additionalProperties"),
        *("items", "prefixItems", "minItems", "maxItems", "minLength", "maxLength", "pattern", "format", "minimum"),
    ]
)
SCHEMAS = st.recursive(
    st.sampled_from([None, True, False, -1, 2, 1.5, "", "x", "#", "string", "array", "object"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=6,
)


@given(SCHEMAS, st.sampled_from(DIALECTS))
def test_a_malformed_schema_is_refused_or_passed_over(kinds, value_schema, dialect):
    schema = record(x=value_schema)
    with contextlib.suppress(RequestError, json_schemas.SchemaError):
        kinds["special"].matcher(dialect, schema, strict=False)
    text = dialect.spell([EarlierCall(id="", name="f", arguments={"x": "a"})])
    assert parse([text], dialect, {"f": schema}) == [("call", "f"), ("arguments", '{"x": "a"}')]


def test_the_pattern_of_a_date_knows_the_calendar():
    for year, month, day in np.ndindex(5, 14, 33):
        text = f"{(0, 1900, 2000, 2023, 2024)[year]}-{month:02}-{day:02}"
        try:
            is_date = bool(datetime.date.fromisoformat(text))
        except ValueError:
            is_date = False
        assert bool(re.fullmatch(string_patterns.FORMATS["date"], text)) == is_date, text
