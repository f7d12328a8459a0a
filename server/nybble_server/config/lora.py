"""The settings of LoRA adapters."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nybble_model.errors import NybbleError, check_path, check_positive
from nybble_model.settings import check_settings, number, setting
from nybble_model.spellings import parse_object, parse_words

_FLAG = "--lora-modules"
_EXAMPLE = '{"name": "sql", "path": "adapters/sql"}'
_MAX_NAME_LENGTH = 256
_MOST_ADAPTERS = 1024
_HIGHEST_RANK = 512


class LoraModule(NamedTuple):
    """An adapter to load at the start."""

    name: str
    path: str  # a folder or a Hub id
    base_model_name: str | None = None  # what /v1/models gives as its parent


def check_adapter_name(name: str) -> None:
    """Raise NybbleError unless an adapter can have that name. Commas part the names in vLLM's metric."""
    if not name.strip() or len(name) > _MAX_NAME_LENGTH or "," in name or not name.isprintable():
        remedy = f"Use 1 to {_MAX_NAME_LENGTH} printable characters, with no comma."
        raise NybbleError(f"An adapter cannot be named {reprlib.repr(name)}.", remedy)


def _parse_module(entry: str) -> LoraModule:
    remedy = f"Write NAME=PATH, or JSON such as '{_EXAMPLE}', which may have a base_model_name too."
    if entry.lstrip().startswith("{"):
        fields = parse_object(_FLAG, entry, _EXAMPLE)
    else:
        name, _, path = entry.partition("=")
        fields = {"name": name, "path": path}
    fields = {key: value for key, value in fields.items() if value is not None}
    has_known_keys = {"name", "path"} <= fields.keys() <= set(LoraModule._fields)
    if not has_known_keys or not all(isinstance(value, str) and value.strip() for value in fields.values()):
        raise NybbleError(f"{_FLAG} cannot hold {entry[:200]!r}.", remedy)
    check_adapter_name(fields["name"])
    return LoraModule(**fields)


def _parse_entries(given: Any) -> tuple[str, ...]:
    """One entry or several. A variable holds several as a JSON list, and Python may give paths by name."""
    if isinstance(given, Mapping):
        given = [json.dumps({"name": name, "path": check_path(_FLAG, path)}) for name, path in given.items()]
    entries: list[str] = []
    for word in parse_words(_FLAG, given):
        if word.lstrip().startswith("["):
            items = parse_object(_FLAG, f'{{"items": {word}}}', _EXAMPLE)["items"]
            entries += [item if isinstance(item, str) else json.dumps(item) for item in items]
        else:
            entries.append(word)
    names = [_parse_module(entry).name for entry in entries]
    for name in names:
        if names.count(name) > 1:
            raise NybbleError(f"{_FLAG} has two adapters named {name!r}.", "Give each a name of its own.")
    return tuple(entries)


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraConfig:
    """Which adapters to load at the start, and the room for them. The defaults are vLLM's."""

    enable_lora: bool = setting(False, "Keep room for LoRA adapters, which requests choose by `model`.")
    lora_modules: tuple[str, ...] = setting(
        (), "Adapters to load at the start, from folders or Hub ids.", convert=_parse_entries, metavar="NAME=PATH..."
    )
    max_loras: int = setting(
        1,
        "Adapters in one batch. Requests for others wait.",
        check=number(lambda count: 1 <= count <= _MOST_ADAPTERS, f"Use 1 to {_MOST_ADAPTERS}."),
    )
    max_lora_rank: int = setting(
        16,
        "The highest rank of an adapter.",
        check=number(lambda rank: 1 <= rank <= _HIGHEST_RANK, f"Use 1 to {_HIGHEST_RANK}."),
    )
    max_cpu_loras: int | None = setting(
        None, f"Adapters that may be loaded, all of them in memory. Default: {_MOST_ADAPTERS}.", check=check_positive
    )

    def __post_init__(self) -> None:
        check_settings(self)
        uses = {
            _FLAG: bool(self.lora_modules),
            "--max-loras": self.max_loras != 1,
            "--max-lora-rank": self.max_lora_rank != 16,
            "--max-cpu-loras": self.max_cpu_loras is not None,
        }
        for flag, is_used in uses.items():
            if is_used and not self.enable_lora:
                raise NybbleError(f"{flag} applies only with --enable-lora.", "Add that, or leave it out.")
        needed = max(self.max_loras, len(self.lora_modules))
        if needed > self.max_adapters:
            cause = f"--max-cpu-loras {self.max_adapters} is less than --max-loras or the number of {_FLAG}."
            raise NybbleError(cause, f"Raise it to {needed}: every loaded adapter stays in memory.")

    @property
    def modules(self) -> list[LoraModule]:
        """The entries of --lora-modules."""
        return [_parse_module(entry) for entry in self.lora_modules]

    @property
    def max_adapters(self) -> int:
        """The most that may be loaded under a name."""
        return self.max_cpu_loras or _MOST_ADAPTERS
