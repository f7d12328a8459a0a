"""The metadata that holds a model's tokenizer, its chat templates and its settings of generation."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError
from nybble_model.export.gguf.hyperparameters import USE_ANOTHER_FORMAT
from nybble_model.storage.folder import read_generation_config
from nybble_model.storage.gguf.pre_tokenizers import GPT2_PATTERN, PRE_TOKENIZERS
from nybble_model.storage.gguf.vocabulary import ENDS_OF_TURNS, SAMPLING_KEYS
from nybble_model.text.tokenizer import Tokenizer
from nybble_model.text.tokenizer_loader import is_byte_level
from nybble_model.textfiles import read_json_object

Json = dict[str, Any]

_SPACE = "▁"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)
_PHI3_TOKENS = {"</s>", "<unk>", "<s>", "<|endoftext|>"}
_OTHER_ENDS = ("eot", "eom")  # GGUF's roles for tokens that end an answer, beside eos


@dataclass(slots=True)
class TextMetadata:
    """The entries of a GGUF file under `tokenizer` and `general.sampling`, by their whole keys."""

    entries: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    strips_as_phi3: bool = False  # its added tokens swallow the spaces after them, as Phi-3's do

    def model_name(self, name: str) -> str:
        """The name for `general.name`, by which llama.cpp knows Phi-3's tokenizer, and fails if it is another."""
        if not self.strips_as_phi3:
            return _PHI3_NAME.sub(r"\1 3", name)
        return name if _PHI3_NAME.search(name) else f"{name} (Phi-3)"


def describe_text(tokenizer: Tokenizer, folder: Path, config: Mapping[str, Any], vocab_size: int) -> TextMetadata:
    """Those of the tokenizer in `folder`, for a model with that config.json and that many rows of embeddings.

    Raises NybbleError, naming the cause, if llama.cpp would make other tokens of a text.
    """
    parts = json.loads(tokenizer.to_json())
    model = parts["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        _refuse(f"a {model['type']} model" + (" that marks parts of words" if model["type"] == "BPE" else ""))
    described = TextMetadata()
    if is_byte_level(tokenizer.backend.decoder):
        own = _byte_level(parts, folder, described.notes)
    else:
        own = _sentencepiece(parts, tokenizer, vocab_size)
    own["tokens"], own["token_type"] = _tokens(parts, vocab_size, has_bytes=own["model"] == "llama")

    generation = Config(read_generation_config(folder), "generation_config.json")
    own |= _end_tokens(tokenizer, [generation, Config(config)], own["tokens"])
    own |= _other_roles(tokenizer, config, own) | _suppressed_tokens(generation, vocab_size)
    described.entries = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    described.entries |= _templates(tokenizer) | _sampling(generation)

    stripping = [token["content"] for token in parts["added_tokens"] if token["lstrip"] or token["rstrip"]]
    described.strips_as_phi3 = "</s>" in stripping and _PHI3_TOKENS.issubset(own["tokens"])
    if stripping and not described.strips_as_phi3:
        note = f"GGUF cannot say that tokens such as {stripping[0]} swallow the spaces beside them."
        described.notes.append(f"{note} llama.cpp may keep those spaces.")
    return described


def _refuse(feature: str) -> NoReturn:
    raise NybbleError(f"GGUF cannot hold this tokenizer, which has {feature}.", USE_ANOTHER_FORMAT)


def _steps(part: Json | None) -> list[Json]:
    """The steps of a normalizer or a pre-tokenizer, which may be a sequence of them."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for each in inner for step in _steps(each)]


def _byte_level(parts: Json, folder: Path, notes: list[str]) -> Json:
    own: Json = {"model": "gpt2"}
    for step in _steps(parts["normalizer"]):
        if step["type"] != "NFC":
            _refuse(f"the normalizer {step['type']}")
        own["normalizer.nfc"] = True

    # Some classes of transformers replace the published splitting, which is the one that the model was trained with.
    published = read_json_object(folder / "tokenizer.json") if (folder / "tokenizer.json").is_file() else parts
    patterns = tuple(pattern for step in _steps(published.get("pre_tokenizer")) for pattern in _patterns(step))
    names = [name for name, known in PRE_TOKENIZERS.items() if known.patterns == patterns]
    if not names:
        _refuse(f"a pattern for words that llama.cpp has no name for: {' then '.join(patterns)[:200] or 'none'}")
    ignores_merges = bool(parts["model"].get("ignore_merges"))
    exact_names = [name for name in names if PRE_TOKENIZERS[name].ignore_merges == ignores_merges]
    own["pre"] = (exact_names or names)[0]
    if not exact_names:
        notes.append(f"llama.cpp's {own['pre']} differs in ignore_merges, so it may cut a few words differently.")

    own["merges"] = [" ".join(pair) for pair in parts["model"]["merges"]]
    if not own["merges"]:
        _refuse("no merges")
    return own


def _patterns(step: Json) -> list[str]:
    """The patterns by which a step of a pre-tokenizer splits."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [GPT2_PATTERN] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [r"\p{N}"]
    # To keep only the matches is to isolate them, as the known patterns leave nothing between.
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
        return [step["pattern"]["Regex"]]
    return _refuse(f"a pre-tokenizer that llama.cpp lacks: {json.dumps(step)[:200]}")


def _sentencepiece(parts: Json, tokenizer: Tokenizer, vocab_size: int) -> Json:
    """llama.cpp joins the neighbours whose union scores best, so a token's score is minus the rank of its merge."""
    model = parts["model"]
    if not model["byte_fallback"]:
        _refuse("neither byte-level tokens nor a fallback to bytes")
    for step in _steps(parts["normalizer"]) + _steps(parts["pre_tokenizer"]):
        marks_spaces = _SPACE in (step.get("prepend"), step.get("content"), step.get("replacement"))
        if not marks_spaces or step.get("split"):
            _refuse(f"a step that llama.cpp lacks: {json.dumps(step, ensure_ascii=False)[:200]}")

    ranks: dict[str, int] = {}
    for first, second in model["merges"]:
        ranks.setdefault(first + second, len(ranks))
    scores = [-float(ranks.get(tokenizer.spelling(token_id), len(ranks))) for token_id in range(vocab_size)]
    first_token = tokenizer.spelling(tokenizer.encode("a", add_special_tokens=False)[0])
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": first_token.startswith(_SPACE)}


def _tokens(parts: Json, vocab_size: int, *, has_bytes: bool) -> tuple[list[str], list[int]]:
    """Each row's token and type. llama.cpp hides control tokens in an answer, and shows user-defined ones."""
    found = {}
    for token, token_id in parts["model"]["vocab"].items():
        is_byte = has_bytes and _BYTE_TOKEN.fullmatch(token)
        found[token_id] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in parts["added_tokens"]:
        if has_bytes and added["content"] == parts["model"]["unk_token"]:
            found[added["id"]] = added["content"], TokenType.UNKNOWN
        elif added["special"]:
            found[added["id"]] = added["content"], TokenType.CONTROL
        else:  # it is looked for in the text as that is given
            text = added["content"].replace(_SPACE, " ") if has_bytes else added["content"]
            found[added["id"]] = text, TokenType.USER_DEFINED
    if max(found) >= vocab_size:
        _refuse(f"the token {found[max(found)][0]!r} at {max(found)}, beyond the model's {vocab_size} embeddings")
    rows = [found.get(token_id, (f"[PAD{token_id}]", TokenType.UNUSED)) for token_id in range(vocab_size)]
    return [token for token, _ in rows], [int(token_type) for _, token_type in rows]


def _end_tokens(tokenizer: Tokenizer, configs: list[Config], tokens: list[str]) -> Json:
    """The tokenizer's own, and those of the first config that lists any. Only Ollama reads the whole list."""
    stated = next((each for each in configs if each.fields.get("eos_token_id") is not None), Config({}))
    listed = stated.fields.get("eos_token_id", [])
    candidates = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    ids = list(dict.fromkeys(token_id for token_id in candidates if token_id is not None))
    if not all(type(token_id) is int and 0 <= token_id < len(tokens) for token_id in ids):
        stated.reject("eos_token_id", f"it must be ids below {len(tokens)}")
    if not ids:
        _refuse("no token that ends an answer")

    # llama.cpp knows the usual ones by their spelling, so the two other roles go first to those that it does not.
    others = sorted(ids[1:], key=lambda token_id: tokens[token_id] in ENDS_OF_TURNS)
    for token_id in others[len(_OTHER_ENDS) :]:
        if tokens[token_id] not in ENDS_OF_TURNS:
            cause = f"GGUF has room for three tokens that end an answer, and {tokens[token_id]!r} is a further one."
            raise NybbleError(cause, f"List fewer under eos_token_id in {stated.source}.")
    roles: Json = {f"{role}_token_id": token_id for role, token_id in zip(_OTHER_ENDS, others, strict=False)}
    return {"eos_token_id": ids[0], "eos_token_ids": ids, **roles}


def _other_roles(tokenizer: Tokenizer, config: Mapping[str, Any], own: Json) -> Json:
    before, after = map(list, tokenizer.surrounding_ids)
    if len(before) > 1 or after not in ([], [own["eos_token_id"]]):
        _refuse("other tokens around each text than one BOS and one EOS")

    def named(name: str) -> int | None:
        token = tokenizer.named_tokens.get(name)
        return None if token is None else tokenizer.backend.token_to_id(token)

    # Without a BOS, llama.cpp would take an arbitrary token for one.
    candidates = [*before, named("bos_token"), config.get("bos_token_id"), own["eos_token_id"]]
    roles = {
        "bos_token_id": next(each for each in candidates if type(each) is int and 0 <= each < len(own["tokens"])),
        "unknown_token_id": named("unk_token"),
        "padding_token_id": named("pad_token"),
        "add_bos_token": bool(before),
        "add_eos_token": bool(after),
    }
    return {key: value for key, value in roles.items() if value is not None}


def _suppressed_tokens(generation: Config, vocab_size: int) -> Json:
    listed: list[object] = generation.get("suppress_tokens", list, [])
    ids = [each for each in listed if type(each) is int and 0 <= each < vocab_size]
    return {"suppress_tokens": ids} if ids else {}


def _templates(tokenizer: Tokenizer) -> Json:
    if tokenizer.template is None:
        return {}
    entries: Json = {"tokenizer.chat_template": tokenizer.template.source()}
    for_tools = tokenizer.template.source(with_tools=True)
    if for_tools != tokenizer.template.source():
        entries |= {"tokenizer.chat_template.tool_use": for_tools, "tokenizer.chat_templates": ["tool_use"]}
    return entries


def _sampling(generation: Config) -> Json:
    values: Json = {key: generation.get(name, float, None) for key, name in SAMPLING_KEYS.items()}
    values["top_k"] = generation.get("top_k", int, None)
    if generation.fields.get("do_sample") is False:
        values["temp"] = 0.0
    return {f"general.sampling.{key}": value for key, value in values.items() if value is not None}
