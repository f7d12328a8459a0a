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
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<｜end▁of▁sentence｜>",
        "[EOS]",
        "[EOT]",
    }
)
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
        return Vocabulary(tokens, types[: len(tokens)], settings)

    def special_id(self, role: str) -> int | None:
        """The token with a role such as "bos" or "eos". Some files give -1, as an unsigned number, for none."""
        default = _SENTENCEPIECE_IDS.get(role) if self.settings.fields.get("model") == "llama" else None
        token_id = self.settings.get(f"{role}_token_id", int, default)
        return token_id if token_id is not None and 0 <= token_id < len(self.tokens) else None

    def end_ids(self) -> list[int]:
        """The tokens that end an answer."""
        ids = {token_id for token_id in map(self.special_id, ("eos", "eot", "eom")) if token_id is not None}
        for token_id, token in enumerate(self.tokens):
            if token in ENDS_OF_TURNS and self.types[token_id] != TokenType.NORMAL:
                ids.add(token_id)
        if {"<|return|>", "<|call|>"} <= {self.tokens[token_id] for token_id in ids}:
            # In gpt-oss's format, <|end|> only parts the messages of one answer.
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
        if vocabulary.settings.fields.get("suppress_tokens"):
            fields["suppress_tokens"] = vocabulary.settings.fields["suppress_tokens"]
    return fields
