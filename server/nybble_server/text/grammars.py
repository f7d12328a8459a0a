"""Writes the grammars that the engine enforces, in llguidance's dialect of Lark.

Most functions give an expression, which `whole_answer` puts in a grammar. The engine compiles it before the request
starts, so a schema that cannot be enforced is refused and never ignored.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.conventions import CallStyle, ReasoningTags

MAX_GRAMMAR_CHARS = 256 << 10

# One space at most, after a comma or a colon. Left free, a small model writes white space until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"


def check_size(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARS:
        cause = f"The schemas to enforce take {len(grammar)} characters."
        raise RequestError(cause, f"Keep them within {MAX_GRAMMAR_CHARS}.", "response_format")


def from_response_format(wanted: Mapping[str, Any] | None) -> str | None:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return from_schema({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return from_schema(schema)
    remedy = 'Use the type "text" or "json_object", or "json_schema" with {"json_schema": {"schema": {...}}}.'
    raise RequestError("response_format is not valid.", remedy, "response_format")


def from_schema(schema: Mapping[str, Any]) -> str:
    check_size(text := json.dumps(schema))
    schema = json.loads(text)
    if not any(f'"{keyword}"' in text for keyword in ("allOf", "oneOf")):
        objects: list[dict[str, Any]] = []
        if _find_objects(schema, objects):
            for node in objects:
                node["additionalProperties"] = False
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _find_objects(node: Any, found: list[dict[str, Any]]) -> bool:
    """Collects the objects that list their properties and are silent about others, where a model would invent more.

    False if the schema combines objects: closing one of those could leave nothing that matches.
    """
    if not isinstance(node, dict):
        return True
    properties, required = node.get("properties"), node.get("required", [])
    if ("$ref" in node or "anyOf" in node) and node.keys() & {"properties", "required"}:
        return False
    if isinstance(properties, dict) and isinstance(required, list):
        is_silent = not node.keys() & {"additionalProperties", "patternProperties", "minProperties"}
        if properties and is_silent and all(isinstance(name, str) and name in properties for name in required):
            found.append(node)
    children = [node.get("items"), node.get("additionalProperties")]
    for keyword in ("properties", "$defs", "definitions", "anyOf", "prefixItems"):
        group = node.get(keyword)
        children += group.values() if isinstance(group, dict) else group if isinstance(group, list) else []
    return all(_find_objects(child, found) for child in children)


def from_choices(choices: list[str]) -> str:
    return f"({' | '.join(map(_literal, choices))})"


def from_regex(pattern: str) -> str:
    import llguidance  # few requests need it here, and start-up is quicker without

    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def from_user_grammar(text: str) -> str:
    """Lark or GBNF. This gives a whole grammar, and not an expression."""
    from llguidance.gbnf_to_lark import any_to_lark

    check_size(text)
    try:
        return any_to_lark(text)
    except Exception as error:  # the converter raises plain Exception
        raise RequestError(f"The grammar is not valid: {error}.", "Write Lark or GBNF.", "structured_outputs") from None


class GrammarBuilder:
    """Collects the rules of one answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def calls(self, style: CallStyle, tools: Mapping[str, Any], *, several: bool, after_text: bool = False) -> str:
        """Calls of `tools`, which maps names to schemas. With `after_text`, any text, which calls may follow."""
        each = []
        for name, schema in tools.items():
            # Each schema is a grammar of its own, so that its references resolve.
            is_empty = not schema or schema.get("properties") == {}
            closed = {"additionalProperties": False} if is_empty and not schema.get("required") else {}
            arguments = self._rule(from_schema({"type": "object", **closed, **schema}))
            # The lexer never backs out of a lexeme, so the head is cut where other JSON that may come instead is.
            head = self._sequence(*re.split(r'("[^"]*")', style.head(name)), style.name_end)
            each.append(f"{head} {arguments} {self._sequence(style.tail)}")
        call = self._rule(" | ".join(each))
        marker = "" if style.is_bare else self._sequence(style.marker)
        before, between = self._sequence(style.before), self._sequence(style.between)
        closing = self._sequence(style.after, style.closer)
        if style.is_list:
            rest = f"{before} {call} " + (f"({between} {call})* " if several else "") + closing
        else:
            one = f"{before} {call} {closing}"
            rest = one + (f" ({between} {marker} {one})*" if several else "")
        if not after_text:
            return f"{marker} {rest}"
        if style.is_bare:
            return rf"(/\s*[^{{\s](?s:.*)/ | {self._sequence(style.marker)}? {rest})"
        return f"({_ANY_TEXT} | {self._text_until(style.marker)} {rest})"

    def whole_answer(self, answer: str, think: ReasoningTags | None, *, is_thinking: bool) -> str:
        """The model may reason freely first."""
        if think:
            thought = self._text_until(think.closer) + r" /\n{1,2}/?"
            answer = f"{thought if is_thinking else f'({self._sequence(think.opener)} {thought})?'} ({answer})"
        return "\n".join([f"start: {answer}", *self._rules])

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _text_until(self, marker: str) -> str:
        if (token := self._token(marker)) is not None:
            return f"{_ANY_TEXT} {token}"
        return self._rule(f"{_ANY_TEXT} {_literal(marker)}", "[lazy]")

    def _sequence(self, *pieces: str) -> str:
        return " ".join(self._token(piece) or _literal(piece) for piece in pieces if piece)

    def _token(self, text: str) -> str | None:
        """llguidance matches no text to a special token, and counts every added token like <this> as special."""
        id_ = self._tokenizer.added_ids.get(text)
        is_special = id_ in self._tokenizer.special_ids or (id_ is not None and text[0] + text[-1] == "<>")
        return f"<[{id_}]>" if is_special else None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
