"""A GGUF model's tokens, and the settings of generation that go with them."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.header import GgufModel

# GGUF names one end-of-sequence token where a model may have several, so llama.cpp also stops at these.
ENDS_OF_TURNS = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|flush|>",
        "<|calls|>",
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<｜end▁of▁sentence｜>",
        "[EOS]",
        "[EOT]",
    }
)
# The formats of gpt-oss and Solar have these, and their <|end|> only parts the messages of one answer.
_ENDS_AFTER_MESSAGES = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_MOST_TOKEN_CHARS = 1 << 12  # far above any model's. Finding a token's merges takes the square of its length.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file gives none
SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """The tokens by id, and the metadata under `tokenizer.ggml`."""

    tokens: list[str]
    types: list[int]  # each a `TokenType`
    settings: Config

    @staticmethod
    def of(model: GgufModel) -> "Vocabulary":
        """Raises NybbleError if the file has none."""
        tokens = model.strings("tokenizer.ggml.tokens")
        if not tokens:
            raise NybbleError(f"{model.path} holds no tokenizer.", "Serve it with --tokenizer.")
        settings = model.under("tokenizer.ggml")
        types: list[int] = settings.get("token_type", list, [TokenType.NORMAL] * len(tokens))
        if len(types) < len(tokens):
            settings.reject("token_type", f"there are {len(tokens)} tokens")
        if max(map(len, tokens)) > _MOST_TOKEN_CHARS:
            settings.reject("tokens", f"none may be longer than {_MOST_TOKEN_CHARS} characters")
        # Some converters left these as ordinary words. llama.cpp corrects that too.
        pairs = zip(tokens, types, strict=False)
        types = [TokenType.CONTROL if token in ENDS_OF_TURNS else stated for token, stated in pairs]
        return Vocabulary(tokens, types, settings)

    def special_id(self, role: str) -> int | None:
        """The token with a role such as "bos" or "eos". Some files give -1, as an unsigned number, for none."""
        default = _SENTENCEPIECE_IDS.get(role) if self.settings.fields.get("model") == "llama" else None
        token_id = self.settings.get(f"{role}_token_id", int, default)
        return token_id if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def listed_ids(self, key: str) -> list[int]:
        """The tokens under a key. As in llama.cpp, ids that the vocabulary lacks are dropped."""
        listed: list[object] = self.settings.get(key, list, [])
        return [each for each in listed if type(each) is int and 0 <= each < len(self.tokens)]

    def end_ids(self) -> list[int]:
        """The tokens that end an answer."""
        ids = {token_id for token_id in map(self.special_id, ("eos", "eot", "eom")) if token_id is not None}
        ids.update(self.listed_ids("eos_token_ids"))  # Ollama's key
        ids.update(token_id for token_id, token in enumerate(self.tokens) if token in ENDS_OF_TURNS)
        spellings = {self.tokens[token_id] for token_id in ids}
        if any(ends <= spellings for ends in _ENDS_AFTER_MESSAGES):
            ids = {token_id for token_id in ids if self.tokens[token_id] != "<|end|>"}
        return sorted(ids)


def generation_config(model: GgufModel) -> dict[str, Any]:
    """The contents of a generation_config.json for the model."""
    sampling = model.under("general.sampling")
    fields = {name: sampling.fields[key] for key, name in SAMPLING_KEYS.items() if key in sampling.fields}
    if sampling.get("top_k", int, 0) > 0:
        fields["top_k"] = sampling.size("top_k")
    if "tokenizer.ggml.tokens" in model.metadata.fields:
        vocabulary = Vocabulary.of(model)
        fields["eos_token_id"] = vocabulary.end_ids()
        suppressed = vocabulary.listed_ids("suppress_tokens")
        if suppressed:
            fields["suppress_tokens"] = suppressed
    return fields
