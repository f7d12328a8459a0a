"""A model's tokenizer with its chat template."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError
from nybble_model.storage.companions import is_template, list_model_files
from nybble_model.text import long_text
from nybble_model.text.chat_template import ChatTemplate, TemplateFault
from nybble_model.text.tokenizer_loader import is_byte_level, load_tokenizer
from nybble_model.textfiles import read_json_object, read_text, refuse_lfs_pointer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PROCESSOR_TEMPLATE = "chat_template.json"  # some wrappers have their template only here, for their processor


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for offset, byte in enumerate(others):
        alphabet[chr(0x100 + offset)] = byte
    return alphabet


class Tokenizer:
    """The tokenizer in a model's folder or GGUF file. The file `chat_template` replaces the model's own template."""

    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        self._wrapped = load_tokenizer(folder)
        if chat_template is None and folder.is_dir():
            for name in filter(is_template, list_model_files(folder)):
                refuse_lfs_pointer(folder / name)  # any text is a valid template
        self._backend = self._wrapped.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self._alphabet = _byte_level_alphabet() if is_byte_level(self._backend.decoder) else None
        self._bytes: dict[int, bytes] = {}
        self.surrounding_ids = long_text.surrounding_ids(self._backend)  # what `add_special_tokens` adds
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)
        self.eos_token_id: int | None = self._wrapped.eos_token_id
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in self._added.items()}
        self.named_tokens: dict[str, Any] = dict(self._wrapped.special_tokens_map)  # eos_token and its like
        source = self._wrapped.chat_template if chat_template is None else read_text(chat_template)
        if source is None and (folder / _PROCESSOR_TEMPLATE).is_file():
            source = Config(read_json_object(folder / _PROCESSOR_TEMPLATE), _PROCESSOR_TEMPLATE).get(
                "chat_template", str, None
            )
        sources = source if isinstance(source, dict) else {"default": source}
        self.template = ChatTemplate(sources, self.named_tokens) if source else None
        if chat_template is not None:
            self._check_template(chat_template, source)

    @property
    def backend(self) -> Any:
        """The tokenizer of the `tokenizers` library."""
        return self._backend

    @property
    def chat_control_tokens(self) -> list[str]:
        """The added tokens that tokenizer_config.json names as markup of the chat, besides the special ones."""
        return list(getattr(self._wrapped, "chat_control_tokens", None) or ())

    @property
    def has_chat_template(self) -> bool:
        """Whether conversations can be rendered."""
        return self.template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text."""
        ids = list(itertools.chain.from_iterable(self.encode_in_pieces(text)))
        if not add_special_tokens:
            return ids
        before, after = self.surrounding_ids
        return [*before, *ids, *after]

    def encode_in_pieces(self, text: str) -> Iterator[list[int]]:
        """The ids of a text without special tokens, in pieces whose time and memory do not grow with the text."""
        try:
            yield from long_text.encode_in_pieces(self._backend, text)
        except (TypeError, UnicodeError):
            raise NybbleError("The text holds half of a surrogate pair.", "Send valid Unicode.") from None

    def decode(self, ids: Sequence[int]) -> str:
        """The text of token ids, special tokens included."""
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def to_json(self) -> str:
        """The tokenizer in the form of tokenizer.json, with every added token."""
        return str(self._backend.to_str())

    def spelling(self, token_id: int) -> str:
        """A token as the vocabulary writes it."""
        return self._backend.id_to_token(token_id) or ""  # models pad their vocabulary with unused ids

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to the middle of a text, which may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def first_token_bytes(self, token_id: int) -> bytes:
        """What the token adds to the start of a text, where SentencePiece drops the space that marks a word."""
        data = self.token_bytes(token_id)
        if not data.startswith(b" "):
            return data
        alone = self.decode([token_id])
        num_spaces = len(alone) - len(alone.lstrip(" "))
        return b" " * num_spaces + data.lstrip(b" ")

    def _find_bytes(self, token_id: int) -> bytes:
        piece = self.spelling(token_id)
        byte_token = _BYTE_TOKEN.fullmatch(piece)
        if self._alphabet is None and byte_token:
            return bytes.fromhex(byte_token[1])
        if not piece or self._is_literal(token_id):
            return piece.encode()
        if self._alphabet is not None and all(char in self._alphabet for char in piece):
            return bytes(self._alphabet[char] for char in piece)
        if self._backend.decoder is None:
            return b" " + piece.encode()
        after_a = str(self._backend.decoder.decode(["a", piece]))  # alone, it would lose a leading space
        return after_a[1:].encode()

    def _is_literal(self, token_id: int) -> bool:
        """Whether the token is spelled as its text. Gemma's added runs of spaces are not: they are runs of U+2581."""
        if token_id not in self._added:
            return False
        is_sentencepiece = self._alphabet is None and self._backend.decoder is not None
        return token_id in self.special_ids or not is_sentencepiece

    def prompt_bytes(self, ids: Sequence[int]) -> list[bytes]:
        """Each token's part of the text that `ids` came from, without the BOS or the space that `encode` adds."""
        pieces = [self.token_bytes(id_) for id_ in ids]
        first = 0  # the place of the text's first token
        if ids and [ids[0]] == self.encode("")[:1]:
            pieces[0] = b""
            first = 1
        if first < len(ids):
            pieces[first] = self.first_token_bytes(ids[first])
        return pieces

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """The prompt for a conversation. `options` are the template's variables."""
        if self.template is None:
            raise NybbleError(
                "This model has no chat template.", "Pass --chat-template FILE, or use plain completions."
            )
        return self.template.render(messages, **options)

    def _check_template(self, path: Path, source: str) -> None:
        remedy = "Give a Jinja template over `messages`."
        if "messages" not in source:
            raise NybbleError(f"The chat template {path} never reads the messages.", remedy)
        if re.match(r'\s*\{\s*"chat_template"', source):
            raise NybbleError(f"The chat template {path} is JSON.", "Save the template's own text, without quotes.")
        try:
            self.render_chat([{"role": "user", "content": "Hello"}])
        except TemplateFault as fault:
            raise NybbleError(f"{path}: {fault.cause}", remedy) from None
        except NybbleError:
            pass  # it may insist on a system message, or on variables of its own
