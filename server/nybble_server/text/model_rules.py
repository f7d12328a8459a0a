"""The rules of a generation_config.json that hold for every answer: tokens that it must not have, and stop strings."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.detokenizer import MAX_STOP_LENGTH, MAX_STOPS

log = logging.getLogger(__name__)

# Fields that change what transformers generates and that are not implemented, with the value that asks for nothing.
_UNAPPLIED = {
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers", "max_time"), None),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
}

_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_StopString = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Stated(msgspec.Struct):
    suppress_tokens: list[_TokenId] = []
    bad_words_ids: list[Annotated[list[_TokenId], msgspec.Meta(min_length=1)]] = []
    stop_strings: _StopString | Annotated[list[_StopString], msgspec.Meta(max_length=MAX_STOPS)] = []


def check_rules(fields: Mapping[str, Any]) -> None:
    """Raise msgspec.ValidationError if one of a generation config's rules is malformed."""
    _read(fields)


def _read(fields: Mapping[str, Any]) -> _Stated:
    return msgspec.convert({name: value for name, value in fields.items() if value is not None}, _Stated)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRules:
    """The rules in the terms of one model's tokens."""

    banned_ids: frozenset[int]
    bad_words_ids: list[list[int]]  # of two or more tokens each
    stop_strings: tuple[str, ...]
    stop_ids: frozenset[int]  # of the stop strings that are special tokens, and so would never show in the text

    @staticmethod
    def of(fields: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int, eos_ids: set[int]) -> "ModelRules":
        """Those of a checked generation config. A token outside the vocabulary is never drawn, so it needs no ban."""
        stated = _read(fields)
        _warn_of_unapplied(fields)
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


def unapplied_fields(fields: Mapping[str, Any]) -> list[str]:
    """The fields of a generation config that ask for something that nybble does not do."""
    return [name for name, neutral in _UNAPPLIED.items() if fields.get(name) not in (None, [], neutral)]


def _warn_of_unapplied(fields: Mapping[str, Any]) -> None:
    """A model is served in spite of its own file, which the user did not write."""
    names = unapplied_fields(fields)
    if names:
        log.warning("nybble does not apply these settings of the generation config: %s.", ", ".join(names))
