"""Keeps a caller's text from becoming control tokens, such as the markers of a turn.

A prompt is one string, in which the template's markers and a message's quotation of them look the same. To tell them
apart, the conversation is rendered a second time with a mask over its strings: a stand-in takes the place of each
character that a control token begins or ends with. The control tokens that are still there are the template's own.
Since characters are masked and not whole tokens, no token can be put together from pieces of several fields either.
"""

import itertools
import json
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import regex  # it lets other threads run during a search
import tokenizers

from nybble_model.errors import NybbleError
from nybble_model.text.long_text import encode_in_pieces
from nybble_model.text.tokenizer import Tokenizer

_BARS = "|｜"
_FIRST_STAND_IN = 0x20000  # rare ideographs, which no template's filter changes: they are printable and have no case
_ESCAPED_STAND_IN = regex.compile(r"\\ud[89ab]..\\ud[c-f]..")
_NOTHING = ""  # what the stand-in before a suspect key stands for


class Mask:
    """Replaces pieces of text by stand-ins, which are characters that one prompt does not have."""

    def __init__(self, pieces: Collection[str], token_names: Collection[str], prompt: str) -> None:
        used = {*prompt, *_ESCAPED_STAND_IN.findall(prompt, concurrent=True)}
        candidates = map(chr, range(_FIRST_STAND_IN, sys.maxunicode))
        unused = (char for char in candidates if char not in used and _escaped(char) not in used)
        self._stand_ins = dict(zip([_NOTHING, *pieces], unused, strict=False))
        if len(self._stand_ins) <= len(pieces):
            raise NybbleError("The messages use every character of Unicode.", "Send text.")
        self._pieces = pieces
        self._token_names = token_names

    def hide(self, value: Any) -> Any:
        """A copy of a JSON value, with all its strings and keys masked."""
        if isinstance(value, str):
            for piece in self._pieces:
                value = value.replace(piece, self._stand_ins[piece])
            return value
        if isinstance(value, Mapping):
            return {self._hide_key(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if hasattr(value, "model_dump"):  # an object of the OpenAI client
            return self.hide(value.model_dump())
        return value

    def reveal(self, text: str) -> str:
        """Undo `hide` in a rendered text."""
        for piece, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, piece).replace(_escaped(stand_in), _escaped(piece))
        return text

    def _hide_key(self, key: Any) -> Any:
        if key in self._token_names:  # some templates write a key as <key>
            return self._stand_ins[_NOTHING] + key
        return self.hide(key)


class ControlTokens:
    """A model's control tokens: its special tokens, and the added tokens that are markup and not words.

    `markers` are the tags of its tool calls and its reasoning. It is safe to share between threads.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._ids = _find_control_tokens(tokenizer, markers)
        self._forbidden_ids = set(self._ids.values())
        # The tokenizer gives this one for any character that it lacks.
        self._forbidden_ids.discard(tokenizer.added_ids.get(tokenizer.named_tokens.get("unk_token", ""), -1))
        self._pieces = sorted({piece for token in self._ids for piece in _pieces_to_mask(token)})
        self._token_names = {token[1:-1] for token in self._ids if token.startswith("<") and token.endswith(">")}
        self._pattern = regex.compile(_any_of(self._ids))
        self._secret = secrets.token_hex(16)
        self._aliased, self._real_ids = self._make_aliased()

    def encode(self, prompt: str, render_masked: Callable[[Mask], str], *, add_special_tokens: bool) -> list[int]:
        """The ids of a rendered prompt, in which only the template's own markers are control tokens.

        `render_masked` renders the prompt again, with the mask over all that came from the caller.
        A prompt that quotes no control token gets exactly the ids that the tokenizer gives it.
        """
        ids = self._tokenizer.encode(prompt, add_special_tokens=False)
        if self._ids:
            mask = Mask(self._pieces, self._token_names, prompt)
            masked = render_masked(mask)
            if not self._is_ordinary(prompt, ids, masked):
                ids = self._encode_masked(masked, mask)
        if not add_special_tokens:
            return ids
        before, after = self._tokenizer.surrounding_ids
        return [*before, *ids, *after]

    def _is_ordinary(self, prompt: str, ids: list[int], masked: str) -> bool:
        own_tokens = self._pattern.findall(masked, concurrent=True)
        if masked != prompt and self._pattern.findall(prompt, concurrent=True) != own_tokens:
            return False
        # A normalizer can make a control token out of other characters, such as full-width ones.
        own_ids = (self._ids[token] for token in own_tokens)  # `in` uses them up, so each serves once and in order
        return all(id_ in own_ids for id_ in ids if id_ in self._forbidden_ids)

    def _encode_masked(self, masked: str, mask: Mask) -> list[int]:
        backend, real_ids = self._aliased, self._real_ids
        aliased = self._pattern.sub(lambda found: self._alias(found[0]), masked)
        ids = []
        for id_ in itertools.chain.from_iterable(encode_in_pieces(backend, mask.reveal(aliased))):
            if id_ in real_ids:
                ids.append(real_ids[id_])
            elif id_ in self._forbidden_ids:  # the vocabulary has it as an ordinary word too
                letters = self._tokenizer.spelling(id_)
                pieces = [token.id for letter in letters for token in backend.model.tokenize(letter)]
                ids += [piece for piece in pieces if piece not in self._forbidden_ids]
            else:
                ids.append(id_)
        return ids

    def _alias(self, token: str) -> str:
        return f"<{self._secret}:{self._ids[token]}>"

    def _make_aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the control tokens only by secret aliases, and the real ids of its added tokens.

        Tokenizing the text between them piece by piece would not do: SentencePiece gives each piece a leading space,
        and some tokens swallow the white space beside them.
        """
        original = self._tokenizer.backend
        backend: Any = tokenizers.Tokenizer(original.model)  # shared, not copied
        backend.normalizer = original.normalizer
        backend.pre_tokenizer = original.pre_tokenizer
        added = {}
        for id_, token in original.get_added_tokens_decoder().items():
            if token.content in self._ids:
                alias = self._alias(token.content)
                added[id_] = tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            else:
                added[id_] = token
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(token.content): id_ for id_, token in added.items()}


def _find_control_tokens(tokenizer: Tokenizer, markers: Collection[str]) -> dict[str, int]:
    """Other added tokens, such as Gemma's `<table>` and its runs of spaces, are ordinary text."""
    template = tokenizer.template
    sources = f"{template.source()}\n{template.source(with_tools=True)}" if template else ""
    declared = {*markers, *tokenizer.chat_control_tokens}
    found = {}
    for token, id_ in tokenizer.added_ids.items():
        is_word = token.isalnum() or not token.replace("▁", " ").strip()
        is_in_bars = token.startswith(("<|", "<｜")) and token.endswith(">")
        if id_ in tokenizer.special_ids or token in declared or is_in_bars or (not is_word and token in sources):
            found[token] = id_
    return found


def _pieces_to_mask(token: str) -> set[str]:
    """A token's brackets and bars. Letters cannot be masked, since a template reads keys and roles."""
    edges = {char for char in (token[0], token[-1]) if not (char.isalnum() or char.isspace() or char == "_")}
    return edges | (set(token) & set(_BARS)) or {token}


def _escaped(text: str) -> str:
    """The text as a template writes it into JSON in ASCII."""
    return json.dumps(text)[1:-1]


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words. It is a trie, because a model may have thousands."""
    by_first_char: dict[str, list[str]] = {}
    may_end = False
    for word in words:
        if word:
            by_first_char.setdefault(word[0], []).append(word[1:])
        else:
            may_end = True
    branches = [regex.escape(char) + _any_of(rests) for char, rests in by_first_char.items()]
    if may_end:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
