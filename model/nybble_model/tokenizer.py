"""A model's tokenizer with its chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from nybble_model.errors import NybbleError, first_line
from nybble_model.folder import list_files
from nybble_model.textfiles import read_text

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


def _load(folder: Path) -> Any:
    files = list_files(folder)
    if not files & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        raise NybbleError(f"{folder} has no tokenizer.json.", "Copy the tokenizer's files there, or pass --tokenizer.")
    import transformers  # slow, and only processes that handle text need it

    try:
        # AutoTokenizer converts the older formats too, but it imports torch.
        loader = transformers.PreTrainedTokenizerFast if "tokenizer.json" in files else transformers.AutoTokenizer
        return loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = f"Cannot load the tokenizer in {folder}: {first_line(error)}."
        raise NybbleError(cause, "Download its files again, or pass --tokenizer.") from None


class Tokenizer:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        self._wrapped = _load(folder)
        self._backend = self._wrapped.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        decoder = self._backend.decoder.__getstate__() if self._backend.decoder else b"null"
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in str(json.loads(decoder)) else None
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)
        self.eos_token_id: int | None = self._wrapped.eos_token_id
        if chat_template is not None:
            self._wrapped.chat_template = read_text(chat_template)
            self._check_template(chat_template)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._wrapped.chat_template)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            # The batch form releases the GIL, so a long prompt does not hold up other threads.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError):
            raise NybbleError("The text holds half of a surrogate pair.", "Send valid Unicode.") from None
        return list(encoding.ids)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to the middle of a text, which may be part of a character."""
        piece: str = self._backend.id_to_token(token_id) or ""  # models pad their vocabulary with unused ids
        if self._alphabet is None and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if token_id in self._added or not piece:
            return piece.encode()
        if self._alphabet is not None and all(char in self._alphabet for char in piece):
            return bytes(self._alphabet[char] for char in piece)
        if self._backend.decoder is None:
            return b" " + piece.encode()
        return str(self._backend.decoder.decode(["a", piece]))[1:].encode()  # alone, it would lose a leading space

    def prompt_bytes(self, ids: Sequence[int]) -> list[bytes]:
        """Each token's part of the text that `ids` came from, without the BOS or the space that `encode` adds."""
        pieces = [self.token_bytes(id_) for id_ in ids]
        first = int(list(ids[:1]) == self.encode("")[:1])
        pieces[:first] = [b""] * first
        if first < len(ids) and not self._backend.decode([ids[first]], skip_special_tokens=False).startswith(" "):
            pieces[first] = pieces[first].removeprefix(b" ")
        return pieces

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """`options` go to the template, which transformers runs in Jinja's sandbox."""
        if not self.has_chat_template:
            raise NybbleError(
                "This model has no chat template.", "Pass --chat-template FILE, or use plain completions."
            )
        if "developer" not in str(self._wrapped.chat_template):
            messages = [{**m, "role": "system"} if m.get("role") == "developer" else m for m in messages]
        try:
            return str(self._wrapped.apply_chat_template(list(messages), tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"The chat template refused the messages: {first_line(error)}."
            raise NybbleError(cause, "Check their roles, order and content.") from error

    def _check_template(self, path: Path) -> None:
        remedy = "Give a Jinja template over `messages`."
        if "messages" not in self._wrapped.chat_template:
            raise NybbleError(f"The chat template {path} never reads the messages.", remedy)
        try:
            self.render_chat([{"role": "user", "content": "Hello"}])
        except NybbleError as error:
            if isinstance(fault := error.__cause__, jinja2.TemplateSyntaxError):
                raise NybbleError(f"{path}, line {fault.lineno}: {first_line(fault)}.", remedy) from None
