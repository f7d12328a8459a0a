"""The patterns that split a text into words, which GGUF gives only by a name, `tokenizer.ggml.pre`."""

from dataclasses import dataclass, replace

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """The splitting of a byte-level BPE tokenizer. Each pattern splits the pieces that the one before it left."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole
    adds_bos: bool = False  # unless the file says otherwise


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _by_letters(digits: str) -> PreTokenizer:
    return PreTokenizer((_either(_CONTRACTIONS, _LEAD + r"\p{L}+", digits, _SIGNS, _SPACES),))


def _cased_words(upper: str, lower: str, ending: str) -> str:
    return _either(f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")


def _without_han(characters: str) -> str:
    return characters.removesuffix("]") + r"&&[^\p{Han}]]"


_QWEN35 = _either(_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = _either(_cased_words(_UPPER, _LOWER, ""), _DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_O200K = _either(_cased_words(_UPPER, _LOWER, _CONTRACTIONS + "?"), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_KIMI_WORDS = _cased_words(_without_han(_UPPER), _without_han(_LOWER), _CONTRACTIONS + "?")
_DEEPSEEK_V3 = _either(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _SPACES,
)
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

# Each with all its names, of which the first is the one to write.
_BY_NAMES = {
    ("gpt-2", "phi-2", "mpt", "olmo", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling"): PreTokenizer(
        (GPT2_PATTERN,)
    ),
    ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): PreTokenizer(
        (_DIGIT, GPT2_PATTERN)
    ),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"): replace(
        _by_letters(_THREE_DIGITS), ignore_merges=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): _by_letters(_THREE_DIGITS),
    ("glm4", "glm5"): replace(_by_letters(_THREE_DIGITS), ignore_merges=True),
    ("qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan", "solar-open"): _by_letters(_DIGIT),
    ("qwen35",): PreTokenizer((_QWEN35,)),
    ("tekken", "pixtral"): PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    ("gpt-4o", "llama4", "kanana2"): PreTokenizer((_O200K,)),
    ("kimi-k2",): PreTokenizer((_either(r"[\p{Han}]+", _KIMI_WORDS, _THREE_DIGITS, _SIGNS, _SPACES),)),
    ("deepseek-v3", "joyai-llm"): PreTokenizer((_THREE_DIGITS, _KANA_AND_HAN, _DEEPSEEK_V3)),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    ("falcon",): PreTokenizer((r"[\p{P}\$\+<=>\^~\|`]+", GPT2_PATTERN, "[0-9][0-9][0-9]")),
    # llama.cpp's guess for files from before there were names.
    ("default",): PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_PATTERN, r"\p{N}+", "[0-9][0-9][0-9]")),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names}
