"""Writes the grammars that the engine enforces, in llguidance's variant of Lark.

A rule here is the right side of a Lark rule, which can be put inside others. The engine compiles a grammar before the
request starts, so a strict schema that cannot be enforced is refused, and a loose one is enforced as far as it can be.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine import json_schemas
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conversation import Json, Tool
from nybble_server.text.reasoning import ReasoningTags, split_markup

MAX_GRAMMAR_CHARS = 256 << 10
ANY_TEXT = "/(?s:.*)/"

# One space at most, after a comma or a colon. Left free, a small model writes white space until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_INTEGER = 2**63 - 1024  # llguidance reads a bound as a float, and this is the largest that is an int64 too
_UUID_FORMAT = re.compile(r"uuid([1-8])")  # pydantic's


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerFormat:
    """What a caller wants an answer to match: a rule, a whole grammar of their own, or neither."""

    rule: str | None = None
    own_grammar: str | None = None  # Lark, or GBNF, which the engine converts

    @property
    def is_free(self) -> bool:
        """Whether any text will do."""
        return self.rule is None and self.own_grammar is None

    @property
    def grammar(self) -> str | None:
        """The grammar of an answer that has no reasoning and no calls."""
        return self.own_grammar if self.rule is None else f"start: {self.rule}"


def check_size(grammar: str) -> None:
    """Refuse a grammar or a schema that is too long to compile."""
    _check_num_chars(len(grammar))


def _check_num_chars(num_chars: int) -> None:
    if num_chars > MAX_GRAMMAR_CHARS:
        cause = f"The schemas to enforce take {num_chars} characters."
        raise RequestError(cause, f"Keep them within {MAX_GRAMMAR_CHARS}.", "response_format")


def from_response_format(wanted: Mapping[str, Any] | None) -> str | None:
    """The rule for OpenAI's `response_format`, or None if it allows any text."""
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return from_schema({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema} as details}:
            return from_schema(schema, is_strict=bool(details.get("strict")))
    remedy = 'Use the type "text" or "json_object", or "json_schema" with {"json_schema": {"schema": {...}}}.'
    raise RequestError("response_format is not valid.", remedy, "response_format")


def from_schema(schema: Mapping[str, Any], *, is_strict: bool = True, owner: str = "the answer") -> str:
    """The rule for a JSON schema. An object that is silent about other properties than its own gets no others."""
    text = json.dumps(schema)
    check_size(text)
    copy = json.loads(text)
    open_objects: list[dict[str, Any]] = []
    combines_schemas = '"allOf"' in text or '"oneOf"' in text
    if not combines_schemas and _find_open_objects(copy, open_objects):
        for node in open_objects:
            node["additionalProperties"] = False
    for node in json_schemas.walk(copy):
        respell(node)
    copy["x-guidance"] = _LAYOUT | {"lenient": not is_strict}
    return json_schemas.as_rule(copy, owner=owner, is_strict=is_strict)


def respell(node: dict[str, Any]) -> None:
    """Say in llguidance's terms what it would refuse. All that matches afterwards matched before."""
    uuid = _UUID_FORMAT.fullmatch(str(node.get("format")))
    if uuid and "pattern" not in node:
        del node["format"]
        node["pattern"] = f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{uuid[1]}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    if "integer" in str(node.get("type")):
        for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
            bound = node.get(keyword)
            if isinstance(bound, int | float) and bound * sign > _MAX_INTEGER:
                node[keyword] = _MAX_INTEGER * sign


def _find_open_objects(node: Any, found: list[dict[str, Any]]) -> bool:
    """Collect the objects that list their properties and are silent about others, where a model would invent more.

    False if the schema combines objects: closing one of those could leave nothing that matches.
    """
    if not isinstance(node, dict):
        return True
    if node.keys() & {"$ref", "anyOf"} and node.keys() & {"properties", "required"}:
        return False
    if _can_be_closed(node):
        found.append(node)
    return all(_find_open_objects(child, found) for child in _subschemas(node))


def _can_be_closed(node: dict[str, Any]) -> bool:
    properties = node.get("properties")
    required = node.get("required", [])
    if not properties or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    if node.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _subschemas(node: dict[str, Any]) -> list[Any]:
    children = [node.get("items"), node.get("additionalProperties")]
    for keyword in ("properties", "$defs", "definitions", "anyOf", "prefixItems"):
        group = node.get(keyword)
        if isinstance(group, dict):
            children += group.values()
        elif isinstance(group, list):
            children += group
    return children


def arguments_schema(tool: Tool) -> Json:
    """The schema that a tool's arguments are held to."""
    schema = tool.parameters
    defaults: Json = {"type": "object"}
    has_no_properties = not schema or schema.get("properties") == {}
    if has_no_properties and not schema.get("required"):
        defaults["additionalProperties"] = False
    return defaults | schema


def from_choices(choices: list[str]) -> str:
    """The rule for exactly one of these strings."""
    check_size("|".join(choices))
    alternatives = " | ".join(literal(choice) for choice in choices)
    return f"({alternatives})"


def from_regex(pattern: str) -> str:
    """The rule for a regular expression."""
    import llguidance  # few requests need it here, and start-up is quicker without

    check_size(pattern)
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


class GrammarBuilder:
    """Collects the named rules of one answer's grammar. Most methods return a rule.

    No free text may begin with `reserved_opener`, so that reasoning cannot pass for text and escape its budget.
    """

    def __init__(self, tokenizer: Tokenizer, reserved_opener: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._reserved_opener = reserved_opener
        self._definitions: list[str] = []
        self._names: dict[str, str] = {}  # by what they stand for, which is defined only once
        self._numbers = itertools.count()
        self._num_chars = 0

    def exactly(self, *pieces: str) -> str:
        """These pieces of text in a row. A marker must be a piece of its own, since it may be a special token."""
        return " ".join(self._special_token(piece) or literal(piece) for piece in pieces if piece)

    def one_of(self, alternatives: list[str]) -> str:
        """Any one of these rules."""
        return self.define(" | ".join(alternatives))

    def json_value(self, schema: Json, tool: Tool) -> str:
        """JSON that matches a tool's schema, or a part of it. Each is a grammar of its own, with its own references."""
        return self.define(from_schema(schema, is_strict=tool.strict, owner=f"the tool {tool.name}"))

    def pattern(self, regex: str, tool: Tool) -> str:
        """The terminal of a regular expression from a tool's schema."""
        import llguidance  # few requests need it here, and start-up is quicker without

        terminal = f"/{llguidance.regex_to_lark(regex, 'dw')}/"  # a schema's digits and letters are ASCII
        return self.terminal(json_schemas.as_terminal(terminal, owner=f"the tool {tool.name}", is_strict=tool.strict))

    def terminal_then(self, expression: str, marker: str, *, lead: str = "") -> str:
        """Text that matches an expression of terminals and does not hold `marker`, and then `lead` and the marker."""
        token = self._special_token(marker)
        if token is None:  # in one lexeme, or the lexer would run on into the marker
            return self.terminal(f"({expression}) {literal(lead + marker)}")
        return f"{self.terminal(f'({expression}) {self.exactly(lead)}')} {token}"

    def free_text(self, pattern: str = ANY_TEXT) -> str:
        """Text that matches `pattern`, at the start of an answer."""
        if self._reserved_opener is None:
            return pattern
        return self.terminal(rf"{pattern} & ~(/\s*/ {literal(self._reserved_opener)} {ANY_TEXT})")

    def anything(self, markers: Sequence[str]) -> str:
        """Any text, with these markers in it even if they are special tokens."""
        tokens = [token for token in map(self._special_token, markers) if token is not None]
        if not tokens:
            return self.free_text()
        return f"{self.free_text()} ({self.one_of(tokens)} {ANY_TEXT})*"

    def text_through(self, marker: str) -> str:
        """Any text up to the first `marker`, and the marker."""
        return self._through(self.free_text(), marker)

    def after_reasoning(
        self, rule: str, tags: ReasoningTags, *, is_open: bool, budget: int | None, lead: str = ""
    ) -> str:
        """Reasoning of at most `budget` tokens, and then `rule`. It is optional unless the prompt has opened it.

        `lead` is white space that may come before its opener.
        """
        if budget is None:
            reasoning = self._through(ANY_TEXT, tags.closer)
        else:
            reasoning = self._at_most_through(budget, tags.closer)
        after_closer = self.exactly(*split_markup(tags.after_closer)) or r"/\n{1,2}/?"
        reasoning = f"{reasoning} {after_closer}"
        if not is_open:
            optional_lead = f"{literal(lead)}? " if lead else ""
            reasoning = f"({optional_lead}{self.exactly(*split_markup(tags.opener))} {reasoning})?"
        return f"{reasoning} ({rule})"

    def terminal(self, expression: str) -> str:
        """A name for an expression of terminals, which is one lexeme."""
        return self._name("TEXT", expression)

    def define(self, rule: str, attributes: str = "") -> str:
        """A name for a rule."""
        return self._name("rule", rule, attributes)

    def declare(self) -> str:
        """A name for a rule that is not yet written, such as one that refers to itself."""
        return f"rule_{next(self._numbers)}"

    def define_declared(self, name: str, rule: str) -> None:
        """Say what a name from `declare` stands for."""
        self._definitions.append(f"{name}: {rule}")
        self._num_chars += len(self._definitions[-1])
        _check_num_chars(self._num_chars)

    def finish(self, rule: str) -> str:
        """The whole grammar of an answer that matches `rule`."""
        return "\n".join([f"start: {rule}", *self._definitions])

    def _through(self, text: str, marker: str, attributes: str = "") -> str:
        token = self._special_token(marker)
        if token is not None:
            return f"{text} {token}"
        return self.define(f"{text} {literal(marker)}", f"[lazy{attributes}]")

    def _at_most_through(self, num_tokens: int, marker: str) -> str:
        """Up to so many tokens of text, and `marker`, which is forced once they are spent."""
        if num_tokens == 0:
            return self.exactly(marker)
        unmarked = self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")
        forced = f"{self.define(unmarked, f'[max_tokens={num_tokens}]')} {self.exactly(marker)}"
        if self._special_token(marker) is not None or num_tokens == 1:
            return forced
        # The lexer would run on into a marker that is plain text, so an early one needs a lexeme of its own. That one
        # gives up a token sooner, because a lexeme that is the last to run out counts as matched.
        return self.one_of([self._through(ANY_TEXT, marker, f", max_tokens={num_tokens - 1}"), forced])

    def _name(self, prefix: str, body: str, attributes: str = "") -> str:
        key = f"{prefix}{attributes}: {body}"
        if key not in self._names:
            self._names[key] = f"{prefix}_{next(self._numbers)}"
            self.define_declared(self._names[key] + attributes, body)
        return self._names[key]

    def _special_token(self, text: str) -> str | None:
        """llguidance matches no text to a special token, and counts every added token like <this> as special."""
        token_id = self._tokenizer.added_ids.get(text)
        if token_id is None:
            return None
        looks_special = text.startswith("<") and text.endswith(">")
        if looks_special or token_id in self._tokenizer.special_ids:
            return f"<[{token_id}]>"
        return None


def literal(text: str) -> str:
    """The terminal of exactly this text."""
    return json.dumps(text, ensure_ascii=False)
