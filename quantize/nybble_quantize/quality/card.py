"""Makes the model card of a checkpoint or an export: its base, licence, recipe and loss, and how to load it."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

import msgspec

from nybble_model.errors import format_bytes
from nybble_model.storage.model_card import ModelCard
from nybble_model.storage.origin import Origin
from nybble_quantize.quality.pages import render_page
from nybble_quantize.quality.summary_lines import record_lines

_BEGIN = "<!-- nybble writes this part again at each push. Put your own text above or below it. -->"
_END = "<!-- The end of nybble's part. -->"
_MARKED = f"{re.escape(_BEGIN)}.*?{re.escape(_END)}"
_UNMARKED = r"^# [^\n]*\n\nA checkpoint made by nybble\..*?model of these weights\."  # as format 1 has it
_GENERATED = re.compile(f"{_MARKED}|{_UNMARKED}", re.DOTALL | re.MULTILINE)

GGUF_NAME = "model.gguf"  # of the file in an export's folder

_FORMAT_NAMES = {
    "gptq": "GPTQ",
    "awq": "AWQ",
    "compressed-tensors": "compressed-tensors",
    "gguf": "GGUF",
    "dense": "dense",
}


def make_card(origin: Origin, draft: ModelCard, *, repo_id: str | None = None) -> ModelCard:
    """The draft with nybble's part written afresh. The draft's own text and metadata are kept.

    Without a `repo_id`, its examples load the current folder.
    """
    metadata = _default_metadata(origin)
    tags = list(dict.fromkeys([*metadata["tags"], *draft.strings("tags")]))
    metadata |= draft.metadata | {"tags": tags}
    if origin.is_quantized and "base_model" in metadata:
        metadata.setdefault("base_model_relation", "quantized")

    generated = f"{_BEGIN}\n\n{_describe(origin, ModelCard(metadata), repo_id).strip()}\n\n{_END}"
    above, *below = _GENERATED.split(draft.text)
    parts = [above.strip(), generated, *(text.strip() for text in below)]
    return ModelCard(metadata, "\n\n".join(filter(None, parts)))


def has_own_text(card: ModelCard) -> bool:
    """Whether a card has any text that nybble did not write."""
    return bool(_GENERATED.sub("", card.text).strip())


def title_of(origin: Origin, card: ModelCard | None = None) -> str:
    """Such as "SmolLM2-135M at 5.28 bits a weight". The base model of a `card` says more than a folder's name."""
    bases = card.strings("base_model") if card else []
    model = bases[0] if len(bases) == 1 else origin.source.model
    name = model.rpartition("/")[2]
    if origin.format == "dense":
        return f"{name}, dequantized" if origin.is_quantized else name
    title = f"{name} at {_bits_per_weight(origin):.2f} bits a weight"
    return f"{title} ({_FORMAT_NAMES[origin.format]})" if _is_export(origin) else title


def _is_export(origin: Origin) -> bool:
    return origin.format in _FORMAT_NAMES


def _bits_per_weight(origin: Origin) -> float:
    return 8 * origin.nbytes / origin.num_parameters


def _default_metadata(origin: Origin) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "transformers" if _is_export(origin) else "nybble",
        "pipeline_tag": "text-generation",
        "tags": ["nybble"],
    }
    if origin.format == "gguf":
        metadata["library_name"] = "gguf"
    if origin.format != "dense" and origin.is_quantized:
        metadata["tags"] += ["quantized", origin.format] if _is_export(origin) else ["quantized"]
    if origin.source.is_on_hub:
        metadata["base_model"] = origin.source.model
    return metadata


def _describe(origin: Origin, card: ModelCard, repo_id: str | None) -> str:
    """The Markdown of nybble's part, for a card with that metadata."""
    model = repo_id or (GGUF_NAME if origin.format == "gguf" else ".")
    serve_flags = origin.recipe.serve_flags if origin.recipe and not _is_export(origin) else None
    size = f"{format_bytes(origin.nbytes)}, {_bits_per_weight(origin):.2f} bits a weight with all tensors counted"
    facts: Mapping[str, Any] = {
        "origin": origin,
        "title": title_of(origin, card),
        "format_name": _FORMAT_NAMES.get(origin.format),
        "base": ", ".join(card.strings("base_model")) or origin.source.model,
        "licence": ", ".join(card.strings("license_name") or card.strings("license")),
        "lines": [("Size", size), *record_lines(msgspec.to_builtins(origin))],
        "is_in_folder": repo_id is None,
        "shell_model": shlex.quote(model),
        "python_model": json.dumps(model),
        "serve_arguments": shlex.join([model, *(serve_flags or "").split()]),
    }
    return render_page("card.md", facts)
