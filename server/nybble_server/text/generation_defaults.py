"""What a request gets for the options that it leaves unset, from generation_config.json and the server's settings."""

import hashlib
import mmap
import os
import secrets
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from nybble_model.errors import NybbleError
from nybble_model.spellings import parse_path
from nybble_model.storage.folder import read_config, read_generation_config
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.textfiles import read_json_object
from nybble_server.config import GenerationConfig
from nybble_server.engine.sampling_params import RequestError, SamplingParams, check_between
from nybble_server.text.model_rules import check_rules, unapplied_fields

SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_FILE = "generation_config.json"
_OVERRIDE_FLAG = "--override-generation-config"
_OVERRIDABLE = (*SAMPLING_FIELDS, "do_sample", "max_new_tokens", "suppress_tokens", "bad_words_ids", "stop_strings")


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationDefaults:
    """A served model's sampling defaults, limits on an answer, and end-of-sequence tokens."""

    fields: dict[str, Any]  # all of the generation config that is in force
    sampling: dict[str, Any]
    max_tokens: int | None  # for a request that gives none
    max_tokens_limit: int | None  # for every request
    eos_ids: list[int | None]


def read_defaults(folder: Path, config: GenerationConfig) -> GenerationDefaults:
    """The defaults for the model in `folder`. Its own end-of-sequence tokens hold beside those of the settings.

    As in vLLM, a `max_new_tokens` from the settings limits every answer, and the model's own is only a default.
    """
    path = folder if is_gguf(folder) else folder / _FILE
    fields = read_generation_config(folder)
    own_fields = fields if config.generation_config == "auto" else {}
    chosen_fields, chosen = read_chosen_defaults(config)
    sampling = _parse(own_fields, str(path)) | chosen
    max_tokens = sampling.pop("max_new_tokens", None)
    return GenerationDefaults(
        fields=own_fields | chosen_fields,
        sampling=sampling,
        max_tokens=max_tokens,
        max_tokens_limit=chosen.get("max_new_tokens"),
        eos_ids=_own_eos_ids(folder, fields) + _as_ids(chosen_fields.get("eos_token_id"), path),
    )


def read_chosen_defaults(config: GenerationConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The generation config that the settings give, whole and as `_parse` reads it.

    It needs no model, so it can find their faults before one is loaded.
    """
    fields: dict[str, Any] = {}
    chosen: dict[str, Any] = {}
    if config.generation_config not in ("auto", "vllm"):
        fields, chosen = _read_chosen_file(config.generation_config)
    overrides = config.override_generation_config or {}
    for name, value in overrides.items():
        if name not in _OVERRIDABLE or value is None:
            cause = f"{_OVERRIDE_FLAG} cannot {'unset' if name in _OVERRIDABLE else 'set'} {name!r}."
            raise NybbleError(cause, f"Give values for any of: {', '.join(_OVERRIDABLE)}.")
    if overrides.get("max_new_tokens") == 0:  # in a file, that stands for no limit
        raise NybbleError(f"{_OVERRIDE_FLAG} cannot set max_new_tokens to 0.", "Use 1 or more, or leave it out.")
    if overrides.get("do_sample") and "temperature" not in overrides:
        raise NybbleError(f"{_OVERRIDE_FLAG} sets do_sample without a temperature.", "Give the temperature too.")
    return fields | overrides, chosen | _parse(overrides, _OVERRIDE_FLAG)


def _read_chosen_file(place: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file of --generation-config, whole and as `_parse` reads it."""
    path = parse_path("--generation-config", place)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a text that is too long to be a name)
        cause = f"--generation-config cannot be {place!r}."
        raise NybbleError(cause, f"Use auto, vllm, or a folder that holds a {_FILE}.")
    file = path / _FILE if path.is_dir() else path
    fields = read_json_object(file)
    if names := unapplied_fields(fields):
        raise NybbleError(f"nybble cannot apply these settings of {file}: {', '.join(names)}.", "Remove them.")
    _as_ids(fields.get("eos_token_id"), file)
    return fields, _parse(fields, str(file))


def _parse(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """The sampling fields and the `max_new_tokens` that a generation config sets, checked."""
    defaults = {name: fields[name] for name in SAMPLING_FIELDS if fields.get(name) is not None}
    try:
        if msgspec.convert(fields.get("do_sample"), bool | None) is False:
            defaults["temperature"] = 0.0
        msgspec.convert(defaults, SamplingParams)  # checks their types and ranges
        check_rules(fields)
        if max_tokens := msgspec.convert(fields.get("max_new_tokens"), int | None):
            check_between("max_new_tokens", max_tokens, 1, 2**31)
            defaults["max_new_tokens"] = max_tokens
    except (msgspec.ValidationError, RequestError) as error:
        raise _bad_setting(source, error) from None
    return defaults


def _own_eos_ids(folder: Path, fields: dict[str, Any]) -> list[int | None]:
    eos_ids = fields.get("eos_token_id")
    if eos_ids is None:
        eos_ids = read_config(folder).get("eos_token_id")
    return _as_ids(eos_ids, folder / _FILE)


def _as_ids(eos_ids: object, file: Path) -> list[int | None]:
    """An `eos_token_id`, which is one id, a list of them or null."""
    if eos_ids is None:
        return []
    try:
        return msgspec.convert(eos_ids if isinstance(eos_ids, list) else [eos_ids], list[int | None])
    except msgspec.ValidationError as error:
        raise _bad_setting(str(file), error) from None


def _bad_setting(source: str, error: Exception) -> NybbleError:
    return NybbleError(f"{source} has a bad setting: {str(error).rstrip('.')}.", "Correct it.")


class SeedSource:
    """Seeds for the sequences that have none: random ones, or with --seed the same series in every run."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        # In shared memory, because a large request is prepared in a forked process, whose draws must count too.
        self._num_drawn = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def draw(self) -> int:
        """The next seed, of 64 bits."""
        if self._seed is None:
            return secrets.randbits(64)
        self._num_drawn[0] = index = self._num_drawn[0] + 1
        digest = hashlib.blake2b(struct.pack("<QQ", self._seed, index), digest_size=8).digest()
        return int.from_bytes(digest)
