"""Reads how a model embeds text, from the files of sentence-transformers or from a GGUF file's metadata.

A setting that would change that library's vectors is either followed or refused by name.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.embedder import (
    Activation,
    ChatInput,
    DenseModule,
    Embedder,
    LayerNormModule,
    NormalizeModule,
    PoolingMode,
    VectorModule,
    is_base_model,
)
from nybble_model.errors import NybbleError
from nybble_model.storage.companions import MODULE_FOLDER, MODULE_WEIGHTS, MODULES_FILE
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.textfiles import read_json, read_json_object

_LIBRARY = "sentence_transformers."
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_OLD_MODE_KEYS: dict[str, PoolingMode] = {  # in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
GGUF_MODES: dict[int, PoolingMode] = {1: "mean", 2: "cls", 3: "lasttoken"}  # 0 is no pooling, and 4 a reranker's
# The keys of sentence_bert_config.json that are read, or that only say how the same result is computed.
_TRANSFORMER_KEYS = (
    *("do_lower_case", "max_seq_length", "modality_config", "module_output_name", "processing_kwargs"),
    *("transformer_task", "unpad_inputs"),
)
_NO_LIMIT = 10**9  # a tokenizer without a limit states 1e30
_ELSEWHERE = "Use a model without it, or run this one with sentence-transformers."


class _Entry(NamedTuple):
    """One module in modules.json."""

    kind: str  # the name of one of the library's classes, or the whole path of any other
    folder: str


def is_embedder(path: Path, config: Mapping[str, Any]) -> bool:
    """Whether the model in a folder or a GGUF file is made to embed text: it states a pooling, or has no head."""
    if is_gguf(path):
        return bool(_gguf_settings(path).get("pooling_type", int, 0))
    return is_base_model(config) or any(entry.kind == "Pooling" for entry in _read_entries(path))


def read_embedder(path: Path, config: Mapping[str, Any], hidden_size: int) -> Embedder:
    """How the model in a folder or a GGUF file embeds text. `config` is the contents of its config.json."""
    settings = Config(config)
    if settings.fields.get("use_bidirectional_attention") is True:  # Gemma's key, which other types' own code reads too
        settings.unsupported("use_bidirectional_attention")
    if "AutoModel" in settings.child("auto_map").fields:
        raise NybbleError(
            "config.json has an auto_map to the model's own code, which nybble never runs.",
            "Such code often attends in both directions. Remove auto_map only if the model is a plain causal decoder.",
        )
    embedder = Embedder(hidden_size=hidden_size, matryoshka_dimensions=_matryoshka_dimensions(settings))
    if is_gguf(path):
        own = _gguf_settings(path)
        pooling_type = own.choice("pooling_type", [0, *GGUF_MODES], 0)
        return replace(embedder, modes=(GGUF_MODES.get(pooling_type, "lasttoken"),))
    entries = _read_entries(path)
    if not entries:
        return embedder
    _check_entries(path, entries)
    embedder = _with_input_settings(embedder, path)
    embedder = _with_model_settings(embedder, _read_optional(path / "config_sentence_transformers.json"))
    embedder = _with_pooling(embedder, _read(path / entries[1].folder / "config.json"))
    return _with_modules(embedder, path, entries[2:])


def _gguf_settings(path: Path) -> Config:
    from nybble_model.storage.gguf.header import read_model  # the gguf package is slow to import

    model = read_model(path)
    return model.under(model.architecture_name)


def _read(path: Path) -> Config:
    return Config(read_json_object(path), str(path))


def _read_optional(path: Path) -> Config:
    return _read(path) if path.is_file() else Config({}, str(path))


def _matryoshka_dimensions(config: Config) -> tuple[int, ...] | None:
    """vLLM's two keys. Most models that can be cut state neither."""
    counts: list[Any] = config.get("matryoshka_dimensions", list, [])
    if not all(type(count) is int and count > 0 for count in counts):
        config.reject("matryoshka_dimensions", "it must be a list of positive numbers")
    if counts or not config.flag("is_matryoshka", True):
        return tuple(counts)
    return None


def _read_entries(folder: Path) -> list[_Entry]:
    path = folder / MODULES_FILE
    if not path.is_file():
        return []
    listed = read_json(path)
    if not isinstance(listed, list) or not all(isinstance(fields, dict) for fields in listed):
        raise NybbleError(f"{path} does not hold a list of modules.", "Correct the file, or download it again.")
    entries = []
    for fields in listed:
        module = Config(fields, str(path))
        class_path = module.get("type", str, "")
        kind = class_path.rpartition(".")[2] if class_path.startswith(_LIBRARY) else f"{class_path} (its own code)"
        entries.append(_Entry(kind, module.get("path", str, "")))
    return entries


def _check_entries(folder: Path, entries: list[_Entry]) -> None:
    path = folder / MODULES_FILE
    kinds = [entry.kind for entry in entries]
    for kind in kinds:
        if kind not in _KINDS:
            raise NybbleError(f"{path} has the module {kind[:200]}, which nybble does not implement.", _ELSEWHERE)
    if kinds[:2] != list(_KINDS[:2]) or set(kinds[2:]) & set(_KINDS[:2]):
        cause = f"{path} has the modules {', '.join(kinds[:10])}."
        raise NybbleError(cause, "Use a model that begins with its only Transformer and its only Pooling.")
    # Only such folders are downloaded, copied into checkpoints and checked there.
    misplaced = [entries[0]] if entries[0].folder else []
    misplaced += [entry for entry in entries[1:] if "/" in entry.folder or not fnmatchcase(entry.folder, MODULE_FOLDER)]
    if misplaced:
        cause = f"{path} has its {misplaced[0].kind} module in {misplaced[0].folder[:200]!r}."
        raise NybbleError(cause, "Save the model again with sentence-transformers, which names folders like 1_Pooling.")


def _with_input_settings(embedder: Embedder, folder: Path) -> Embedder:
    own = _read_optional(folder / "sentence_bert_config.json")
    for key, value in own.fields.items():
        if value and key not in _TRANSFORMER_KEYS:
            own.unsupported(key)
    own.require("transformer_task", "feature-extraction")
    own.require("module_output_name", "token_embeddings")
    chat = _chat_input(own)
    if chat is not None:
        own.require("do_lower_case", False)

    tokenizer = _read_optional(folder / "tokenizer_config.json")
    max_tokens = None
    if own.fields.get("max_seq_length") is not None:
        max_tokens = own.size("max_seq_length")
    elif tokenizer.number("model_max_length", _NO_LIMIT) < _NO_LIMIT:
        max_tokens = int(tokenizer.number("model_max_length"))
    return replace(
        embedder,
        lowercases=own.flag("do_lower_case"),
        chat=chat,
        max_tokens=max_tokens,
        truncation_side=tokenizer.choice("truncation_side", ["left", "right"], "right"),
    )


def _chat_input(own: Config) -> ChatInput | None:
    """The library sends every text through the chat template if the model takes messages at all."""
    processing = own.child("processing_kwargs")
    for group in processing.fields.keys() - {"audio", "image", "video"}:
        options = processing.child(group)
        for key in options.fields:
            if (group, key) != ("chat_template", "add_generation_prompt"):
                options.unsupported(key)
    modalities = own.child("modality_config")
    takes_messages = "message" in modalities.fields
    modality = modalities.child("message" if takes_messages else "text")
    modality.require("method", "forward")
    modality.require("method_output_name", "last_hidden_state")
    if not takes_messages:
        return None
    return ChatInput(
        has_parts=modality.choice("format", ["flat", "structured"]) == "structured",
        add_generation_prompt=processing.child("chat_template").flag("add_generation_prompt"),
    )


def _with_model_settings(embedder: Embedder, config: Config) -> Embedder:
    config.require("model_type", "SentenceTransformer")
    stated = config.child("prompts")
    prompts = {"query": "", "document": ""}  # the library always knows these names
    prompts |= {name: stated.get(name, str, "") for name in stated.fields}
    default_name = config.get("default_prompt_name", str, None)
    if default_name is not None and default_name not in prompts:
        config.reject("default_prompt_name", "it must be one of its prompts")
    truncate_dim = None if config.fields.get("truncate_dim") is None else config.size("truncate_dim")
    return replace(embedder, prompts=prompts, default_prompt_name=default_name, truncate_dim=truncate_dim)


def _with_pooling(embedder: Embedder, config: Config) -> Embedder:
    stated = config.fields.get("pooling_mode")
    modes: list[Any]
    if stated is None:
        modes = [mode for key, mode in _OLD_MODE_KEYS.items() if config.flag(key)] or ["mean"]
    else:
        modes = stated if isinstance(stated, list) else [stated]
    if not modes or not all(mode in get_args(PoolingMode) for mode in modes):
        config.unsupported("pooling_mode", get_args(PoolingMode))
    return replace(embedder, modes=tuple(modes), include_prompt=config.flag("include_prompt", True))


def _with_modules(embedder: Embedder, folder: Path, entries: list[_Entry]) -> Embedder:
    """Add the modules after the pooling. A last Normalize becomes `normalize`, which a request may change."""
    for entry in entries:
        if entry.kind != "Dropout":
            module = _read_module(folder, entry, embedder.modules_width)
            embedder = replace(embedder, modules=(*embedder.modules, module))
    if embedder.modules and isinstance(embedder.modules[-1], NormalizeModule):
        return replace(embedder, modules=embedder.modules[:-1], normalize=True)
    return replace(embedder, normalize=False)


def _read_module(folder: Path, entry: _Entry, input_width: int) -> VectorModule:
    path = folder / entry.folder / "config.json"
    config = _read_optional(path) if entry.kind == "Normalize" else _read(path)
    for key in ("module_input_name", "module_output_name"):
        config.require(key, "sentence_embedding")
    if entry.kind == "Normalize":
        return NormalizeModule()

    width_key = "dimension" if entry.kind == "LayerNorm" else "in_features"
    if config.size(width_key) != input_width:
        config.reject(width_key, f"its input has {input_width} numbers")
    candidates = [f"{entry.folder}/{name}" for name in MODULE_WEIGHTS]
    weights_file = next((name for name in candidates if (folder / name).is_file()), None)
    if weights_file is None:
        raise NybbleError(f"{folder / candidates[0]} is missing.", "Download or copy the model again.")
    if entry.kind == "LayerNorm":
        return LayerNormModule(weights_file=weights_file, dimension=input_width)
    return DenseModule(
        weights_file=weights_file,
        in_features=input_width,
        out_features=config.size("out_features"),
        has_bias=config.flag("bias", True),
        activation=_activation(config),
        has_residual=config.flag("use_residual"),
    )


def _activation(config: Config) -> Activation:
    class_path = config.get("activation_function", str, "torch.nn.Tanh")
    known: tuple[Activation, ...] = get_args(Activation)
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.nn.") or name not in known:
        config.unsupported("activation_function", known)
    return known[known.index(name)]
