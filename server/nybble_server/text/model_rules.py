"""The rules of a generation_config.json that hold for every answer: tokens that it must not have, and stop strings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.detokenizer import MAX_STOP_LENGTH, MAX_STOPS

_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Stated(msgspec.Struct):
    suppress_tokens: list[_TokenId] = []
    bad_words_ids: list[Annotated[list[_TokenId], msgspec.Meta(min_length=1)]] = []
    stop_strings: _StopString | Annotated[list[_StopString], msgspec.Meta(max_length=MAX_STOPS)] = []


RULE_FIELDS = _Stated.__struct_fields__


def parse_rules(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a generation config's fields that are rules. Raises msgspec.ValidationError if one is malformed."""
    rules = {name: fields[name] for name in RULE_FIELDS if fields.get(name) is not None}
    msgspec.convert(rules, _Stated)
    return rules


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRules:
    """The rules in the terms of one model's tokens."""

    banned_ids: frozenset[int]
    bad_words_ids: list[list[int]]  # of two or more tokens each
    stop_strings: tuple[str, ...]
    stop_ids: frozenset[int]  # of the stop strings that are special tokens, and so would never show in the text

    @staticmethod
    def of(rules: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int, eos_ids: set[int]) -> "ModelRules":
        """Those of `parse_rules`, for a model. A token outside its vocabulary cannot be drawn, so it needs no ban."""
        stated = msgspec.convert(rules, _Stated)
        banned_ids = {id_ for id_ in stated.suppress_tokens if id_ < vocab_size}
        words = [word for word in stated.bad_words_ids if max(word) < vocab_size]
        # As in transformers, the end of an answer is never a bad word.
        banned_ids |= {word[0] for word in words if len(word) == 1} - eos_ids

        stops = [stated.stop_strings] if isinstance(stated.stop_strings, str) else stated.stop_strings
        added_ids = {tokenizer.added_ids[stop] for stop in stops if stop in tokenizer.added_ids}
        return ModelRules(
            banned_ids=frozenset(banned_ids),
            bad_words_ids=[word for word in words if len(word) > 1],
            stop_strings=tuple(stops),
            stop_ids=frozenset(id_ for id_ in added_ids & tokenizer.special_ids if id_ < vocab_size),
        )
