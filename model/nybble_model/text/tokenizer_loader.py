"""Loads a folder's tokenizer with the class that transformers' AutoTokenizer would choose.

The class matters: it supplies the named tokens that the files leave out, and rebuilds the steps around the vocabulary.
AutoTokenizer itself imports torch, which the HTTP process must not. A test compares the two choices for every family.
transformers is imported where it is used: it is slow, and only processes that handle text need it.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError, first_line
from nybble_model.progress import stage
from nybble_model.storage.companions import is_tokenizer_file, list_model_files
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.textfiles import read_json_object, read_text, refuse_lfs_pointer

_GENERIC = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is
# By model type: the class for files that name none,
_DEFAULT_CLASSES = {
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "olmoe": "GPTNeoXTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "qwen3_next": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_vl_moe": "Qwen2Tokenizer",
}
# and the class that is used whatever they name.
_FIXED_CLASSES = {
    "glm4": _GENERIC,
    "ministral3": _GENERIC,
    "mistral3": _GENERIC,
    "olmo2": _GENERIC,
    "olmo3": _GENERIC,
    "phi3": _GENERIC,
    "granite": _GENERIC,
    "granitemoe": _GENERIC,
    "glm4_moe": _GENERIC,
    "glm4_moe_lite": _GENERIC,
    "mistral": _GENERIC,
    "mixtral": _GENERIC,
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3_5_moe": "Qwen3_5Tokenizer",
    "qwen3_5_moe_text": "Qwen3_5Tokenizer",
}

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # best first
_REMEDY = "Download its files again, or pass --tokenizer."


class _TokenizerFile(msgspec.Struct):
    """The part of tokenizer.json that tells its kind."""

    decoder: dict[str, Any] | None = None


def load_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, as an object of transformers, or a GGUF file's, as one that is like it."""
    if is_gguf(folder):
        from nybble_model.text.gguf_tokenizer import load_gguf_tokenizer

        with stage("Loading the tokenizer"):
            return load_gguf_tokenizer(folder)
    files = list_model_files(folder)
    vocabulary = next((name for name in _VOCABULARIES if name in files), None)
    if vocabulary is None:
        raise NybbleError(
            f"{folder} has no tokenizer.json.", "Copy the tokenizer's files there, or serve it with --tokenizer."
        )
    refuse_lfs_pointer(folder / vocabulary)
    class_name = _class_name(folder, files)
    try:
        if vocabulary == "tokenizer.model":
            _check_sentencepiece(folder / vocabulary)
        with stage("Loading the tokenizer"), _in_utf8(folder, files) as readable:
            tokenizer = _load_as(class_name, readable)
            if class_name != _GENERIC and vocabulary == "tokenizer.json" and _is_mislabelled(tokenizer, readable):
                tokenizer = _load_as(_GENERIC, readable)
    except NybbleError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise NybbleError(f"Cannot load the tokenizer in {folder}: {first_line(error)}.", _REMEDY) from None
    return tokenizer


def is_byte_level(decoder: Any) -> bool:
    """Whether a tokenizer's decoder, or any step of it, is that of byte-level BPE."""
    return decoder is not None and b"ByteLevel" in decoder.__getstate__()  # its state is its JSON


def _class_name(folder: Path, files: set[str]) -> str:
    def settings(name: str) -> Config:
        return Config(read_json_object(folder / name) if name in files else {}, name)

    model, own = settings("config.json"), settings("tokenizer_config.json")
    model_type = model.get("model_type", str, "")
    stated = own.get("tokenizer_class", str, None) or model.get("tokenizer_class", str, None)
    if stated is None:
        return _FIXED_CLASSES.get(model_type) or _DEFAULT_CLASSES.get(model_type, _GENERIC)
    return _FIXED_CLASSES.get(model_type, stated)


def _load_as(class_name: str, folder: Path) -> Any:
    """A name that transformers lacks stands for the generic class. A model's own code is never run."""
    import transformers

    generic = getattr(transformers, _GENERIC)
    named = getattr(transformers, class_name.removesuffix("Fast"), None)
    is_usable = class_name != _GENERIC and isinstance(named, type) and issubclass(named, generic)
    loader: Any = named if is_usable else generic
    return loader.from_pretrained(folder, trust_remote_code=False)


def _is_mislabelled(tokenizer: Any, folder: Path) -> bool:
    """Whether the class is for another kind of vocabulary, and would lose its spaces.

    Many byte-level ones are labelled LlamaTokenizerFast, which is for SentencePiece.
    """
    stored = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile)
    return ("ByteLevel" in json.dumps(stored.decoder)) != is_byte_level(tokenizer.backend_tokenizer.decoder)


def _check_sentencepiece(path: Path) -> None:
    """transformers takes any other file for tiktoken's, and asks for that library."""
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        cause = f"{path} is damaged or is not a SentencePiece model, and there is no tokenizer.json."
        raise NybbleError(cause, _REMEDY) from None


@contextlib.contextmanager
def _in_utf8(folder: Path, files: set[str]) -> Iterator[Path]:
    """The folder, or a stand-in for it if an editor left a byte order mark, which transformers does not take."""
    names = [name for name in files if name == "config.json" or is_tokenizer_file(name)]
    to_convert = [name for name in names if name.endswith((".json", ".jinja", ".txt")) and not _is_utf8(folder / name)]
    if not to_convert:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="nybble-") as stand_in:
        for name in names:
            path = Path(stand_in, name)
            path.parent.mkdir(exist_ok=True)
            if name in to_convert:
                path.write_text(read_text(folder / name), encoding="utf-8")
            else:
                path.symlink_to((folder / name).resolve())
        yield Path(stand_in)


def _is_utf8(path: Path) -> bool:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"
