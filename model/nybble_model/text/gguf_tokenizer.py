"""Builds a tokenizer of the `tokenizers` library from a GGUF file's vocabulary, to give the ids that llama.cpp does."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.gguf.header import GgufModel, read_model
from nybble_model.storage.gguf.pre_tokenizers import PRE_TOKENIZERS
from nybble_model.storage.gguf.vocabulary import Vocabulary
from nybble_model.text.long_text import surrounding_ids

log = logging.getLogger(__name__)

_SPACE = "▁"  # as SentencePiece writes it
_USE_ANOTHER = "Give --tokenizer the model that the file was made from."
_TEMPLATE_KEY = "tokenizer.chat_template"
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")  # of Phi-3's added tokens. The others swallow it.


@dataclass(frozen=True, slots=True, kw_only=True)
class GgufTokenizer:
    """What `Tokenizer` reads of a tokenizer of transformers, under the same names."""

    backend_tokenizer: Any
    eos_token_id: int | None
    special_tokens_map: dict[str, str]
    chat_template: dict[str, str] | None  # by name


def load_gguf_tokenizer(path: Path) -> GgufTokenizer:
    """The tokenizer and the chat templates in a GGUF file."""
    model = read_model(path)
    vocabulary = Vocabulary.of(model)
    try:
        backend = _build(model, vocabulary)
    except NybbleError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise NybbleError(f"Cannot load the tokenizer in {path}: {first_line(error)[:200]}.", _USE_ANOTHER) from None
    ids = {name: vocabulary.special_id(role) for name, role in _NAMED_TOKENS.items()}
    templates = {name: _with_bos(source, backend) for name, source in _templates(model).items()}
    return GgufTokenizer(
        backend_tokenizer=backend,
        eos_token_id=ids["eos_token"],
        special_tokens_map={name: vocabulary.tokens[id_] for name, id_ in ids.items() if id_ is not None},
        chat_template=templates or None,
    )


def _build(model: GgufModel, vocabulary: Vocabulary) -> Any:
    settings = vocabulary.settings
    kind = settings.get("model", str, "")
    ids = _ids_by_token(model, vocabulary)
    adds_bos = True
    if kind == "gpt2":
        backend, adds_bos = _byte_level(model, vocabulary, ids)
    elif kind == "llama":
        adds_space = settings.flag("add_space_prefix", True)
        backend = _sentencepiece(vocabulary, ids, _merges_by_score(vocabulary, ids), adds_space=adds_space)
    elif kind == "gemma4":
        backend = _sentencepiece(vocabulary, ids, _stored_merges(model), adds_space=False)
    else:
        raise NybbleError(f"{model.path} has a tokenizer of the kind {kind[:80]!r}, which nybble lacks.", _USE_ANOTHER)
    _add_tokens(backend, vocabulary, strips_space=kind == "llama" and model.architecture_name == "phi3")
    # Early Gemma 4 files say that there is no BOS, in error.
    adds_bos = settings.flag("add_bos_token", adds_bos) or kind == "gemma4"
    _surround(backend, vocabulary, adds_bos=adds_bos, adds_eos=settings.flag("add_eos_token"))
    return backend


def _ids_by_token(model: GgufModel, vocabulary: Vocabulary) -> dict[str, int]:
    """The converter makes up tokens for the spare rows of an embedding. They are left out, as they have no text."""
    num_tokens = len(vocabulary.tokens)
    while num_tokens > 1 and vocabulary.types[num_tokens - 1] == TokenType.UNUSED:
        num_tokens -= 1
    ids = {token or f"[EMPTY_{id_}]": id_ for id_, token in enumerate(vocabulary.tokens[:num_tokens])}
    if len(ids) < num_tokens:
        raise NybbleError(f"The vocabulary in {model.path} has a token twice.", _USE_ANOTHER)
    return ids


def _byte_level(model: GgufModel, vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Any, bool]:
    """Byte-level BPE, and whether it usually begins a text with BOS."""
    name = vocabulary.settings.get("pre", str, "default")
    if name not in PRE_TOKENIZERS:
        raise NybbleError(f"{model.path} names the pre-tokenizer {name[:80]!r}, which nybble lacks.", _USE_ANOTHER)
    if name == "default":
        log.warning("%s does not say how to split a text into words, so that is guessed. %s", model.path, _USE_ANOTHER)
    splitting = PRE_TOKENIZERS[name]
    backend: Any = tokenizers.Tokenizer(models.BPE(ids, _stored_merges(model), ignore_merges=splitting.ignore_merges))
    if vocabulary.settings.flag("normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], *, adds_space: bool
) -> Any:
    """BPE over characters, with bytes for those that it lacks. `adds_space` puts one before each run of text."""
    unknown_id = vocabulary.special_id("unknown")
    unknown = None if unknown_id is None else vocabulary.tokens[unknown_id]
    backend: Any = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    encoding_steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding_steps: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding_steps.insert(0, normalizers.Prepend(_SPACE))
        decoding_steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding_steps)
    backend.decoder = decoders.Sequence(decoding_steps)
    return backend


def _stored_merges(model: GgufModel) -> list[tuple[str, str]]:
    merges = model.strings("tokenizer.ggml.merges")
    if merges is None:
        raise NybbleError(f"The tokenizer in {model.path} has no merges.", _USE_ANOTHER)
    pairs = []
    for merge in merges:
        space = merge.index(" ", 1)  # the first token may itself be one
        pairs.append((merge[:space], merge[space + 1 :]))
    return pairs


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose union scores best, so each way to cut a token is a merge."""
    scores: list[float] = vocabulary.settings.get("scores", list, [0.0] * len(ids))
    if len(scores) < len(ids):
        vocabulary.settings.reject("scores", f"there are {len(ids)} tokens")
    words = {token: id_ for token, id_ in ids.items() if vocabulary.types[id_] == TokenType.NORMAL}
    ranked = []
    for token, id_ in words.items():
        for cut in range(1, len(token)):
            if token[:cut] in words and token[cut:] in words:
                # It breaks ties from the left, as in a run of spaces. Preferring long left parts does the same.
                ranked.append((-scores[id_], -cut if not token.strip(_SPACE) else 0, id_, cut))
    tokens = vocabulary.tokens
    return [(tokens[id_][:cut], tokens[id_][cut:]) for _, _, id_, cut in sorted(ranked)]


def _add_tokens(backend: Any, vocabulary: Vocabulary, *, strips_space: bool) -> None:
    """Control tokens and user-defined ones are both found whole in a text. Only the first kind is hidden in answers."""
    added = []
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if token and token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            is_special = token_type != TokenType.USER_DEFINED
            rstrip = strips_space and token not in _KEEP_SPACE_AFTER
            added.append(tokenizers.AddedToken(token, special=is_special, rstrip=rstrip, normalized=False))
    backend.add_tokens(added)


def _surround(backend: Any, vocabulary: Vocabulary, *, adds_bos: bool, adds_eos: bool) -> None:
    """Have `add_special_tokens` put BOS before a text, and EOS after it."""
    template = ["$A"]
    special_tokens = []
    for role, is_added, position in (("eos", adds_eos, 1), ("bos", adds_bos, 0)):
        token_id = vocabulary.special_id(role)
        if is_added and token_id is not None:
            template.insert(position, role)
            special_tokens.append({"id": role, "ids": [token_id], "tokens": [vocabulary.tokens[token_id]]})
    if special_tokens:
        backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=special_tokens)


def _templates(model: GgufModel) -> dict[str, str]:
    named = model.under(_TEMPLATE_KEY)
    templates = {"default": model.metadata.get(_TEMPLATE_KEY, str, "")}
    templates |= {name: named.get(name, str, "") for name in named.fields}
    return {name: source for name, source in templates.items() if source}


def _with_bos(template: str, backend: Any) -> str:
    """llama.cpp begins a chat with BOS as it does any text, so some tools take it out of a file's template."""
    before, _ = surrounding_ids(backend)
    if not before or "bos_token" in template:
        return template
    bos = backend.get_added_tokens_decoder().get(before[0])
    return template if bos is None or bos.content in template else "{{ bos_token }}" + template
