"""The files that go with a model's weights: its tokenizer, chat templates, settings, modules and licence."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from nybble_model.errors import NybbleError
from nybble_model.storage.file_errors import reading

_TEMPLATES_FOLDER = "additional_chat_templates"

# sentence-transformers lists a model's modules in one file, and gives each a folder such as 1_Pooling.
MODULES_FILE = "modules.json"
MODULE_FOLDER = "[0-9]*_*"
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # best first

# fnmatch patterns
_TEMPLATES = ("chat_template.jinja", "chat_template.json", f"{_TEMPLATES_FOLDER}/*.jinja")
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",  # for one version of transformers
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_OTHER_VOCABULARIES = (  # read only where there is no tokenizer.json
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_GENERATION = ("generation_config.json",)
_EMBEDDER = (
    MODULES_FILE,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    *(f"{MODULE_FOLDER}/{name}" for name in ("config.json", *MODULE_WEIGHTS)),
)
_LEGAL = ("*licen[cs]e*", "*notice*", "copying*", "copyright*", "*use_policy*", "patents*", "authors*", "citation*")
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".gguf")


def list_model_files(folder: Path) -> set[str]:
    """The files in a model's folder and in those of its templates and modules, named as the Hub lists them."""
    with reading(folder):
        return {name for name in _list_entries(folder) if (folder / name).is_file()}


def refuse_broken_links(folder: Path) -> None:
    """Raise NybbleError if a file that decides the answers is a link to nothing, which would pass for no such file."""
    with reading(folder):
        for name in deciding_files(_list_entries(folder)):
            path = folder / name
            if path.is_symlink() and not path.exists():
                cause = f"{path} is a link to {path.readlink()}, which is missing."
                raise NybbleError(cause, "Download the model again, or copy it with what it links to (cp -rL).")


def companion_files(available: Collection[str]) -> list[str]:
    """Those of the `available` files that are copied into a checkpoint or an export."""
    names = _matching(available, _TEMPLATES + _TOKENIZER + _OTHER_VOCABULARIES + _GENERATION)
    names += embedder_files(available)
    names += [name for name in available if _is_legal(name) and name not in names]
    return sorted(names)


def legal_files(available: Collection[str]) -> list[str]:
    """Those of the `available` files that hold a licence or a notice."""
    return sorted(filter(_is_legal, available))


def deciding_files(available: Collection[str]) -> list[str]:
    """Those of the `available` files that decide a model's answers, apart from its weights."""
    patterns: tuple[str, ...] = ("config.json", *_GENERATION, *_TEMPLATES, *_TOKENIZER)
    if "tokenizer.json" not in available:
        patterns += _OTHER_VOCABULARIES
    return sorted([*_matching(available, patterns), *embedder_files(available)])


def embedder_files(available: Collection[str]) -> list[str]:
    """Those of the `available` files that tell sentence-transformers how to embed text with the model."""
    return _matching(available, _EMBEDDER) if MODULES_FILE in available else []


def is_template(name: str) -> bool:
    """Whether a file holds nothing but a chat template."""
    return bool(_matching([name], _TEMPLATES))


def is_tokenizer_file(name: str) -> bool:
    """Whether a file is part of the tokenizer, as templates are."""
    return bool(_matching([name], _TEMPLATES + _TOKENIZER + _OTHER_VOCABULARIES))


def has_vocabulary(available: Collection[str]) -> bool:
    """Whether a tokenizer can be made from the `available` files."""
    return bool(_matching(available, ("tokenizer.json", *_OTHER_VOCABULARIES)))


def _list_entries(folder: Path) -> set[str]:
    paths = list(folder.iterdir())
    if (folder / _TEMPLATES_FOLDER).is_dir():
        paths += (folder / _TEMPLATES_FOLDER).iterdir()
    if (folder / MODULES_FILE).exists():
        paths += folder.glob(f"{MODULE_FOLDER}/*")
    return {path.relative_to(folder).as_posix() for path in paths}


def _is_legal(name: str) -> bool:
    is_hidden_or_weights = name.startswith(".") or name.endswith(_WEIGHT_ENDINGS)
    return not is_hidden_or_weights and bool(_matching([name.lower()], _LEGAL))


def _matching(names: Iterable[str], patterns: tuple[str, ...]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)  # its * would take a / too

    return sorted(name for name in names if any(matches(name, pattern) for pattern in patterns))
