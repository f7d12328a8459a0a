"""The settings that choose what to load."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from nybble_model.architecture.overrides import Overrides, parse_overrides
from nybble_model.errors import NybbleError
from nybble_model.settings import check_settings, setting
from nybble_model.spellings import parse_path


def _parse_bits(bits: str | float) -> float | None:
    if bits == "none":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 2 <= float(bits) <= 8:
            return float(bits)
    raise NybbleError(f"--bits cannot be {bits!r}.", "Use a number from 2 to 8, such as 4 or 4.5, or none.")


def _parse_download_dir(folder: str | Path) -> Path:
    path = parse_path("--download-dir", folder).absolute()
    if path.is_file():
        raise NybbleError(f"--download-dir cannot be {path}, which is a file.", "Give a folder.")
    return path


def _parse_chat_template(file: str | Path) -> Path:
    if isinstance(file, str) and ("{%" in file or "{{" in file):  # vLLM takes the template itself too
        raise NybbleError("--chat-template takes a file, and not a template's text.", "Save it, and give its path.")
    return parse_path("--chat-template", file)


@dataclass(frozen=True, slots=True, kw_only=True)
class LocatedModel:
    """Where the files that a model's name stands for lie on this machine."""

    folder: Path
    adapter: Path | None = None  # if the name is that of a LoRA adapter, whose base is then in `folder`
    tokenizer: Path | None = None  # that adapter's own, if it has one


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig:
    """Which weights, tokenizer and chat template to load for a model's name."""

    bits: float | None = setting(
        None,
        "Quantize a dense model at load, without calibration. The result is cached.",
        convert=_parse_bits,
        metavar="none|2..8",
    )
    revision: str | None = setting(None, "A branch, tag or commit of a Hub model.")
    download_dir: Path | None = setting(
        None, "Where Hub models are kept. Default: Hugging Face's cache.", convert=_parse_download_dir, metavar="FOLDER"
    )
    hf_overrides: Overrides | None = setting(
        None, "Keys of config.json to replace, as a JSON object.", convert=parse_overrides, metavar="JSON"
    )
    tokenizer: str | None = setting(None, "A folder or Hub id to take the tokenizer from.", convert=str)
    chat_template: Path | None = setting(
        None, "A Jinja file to use as the chat template.", convert=_parse_chat_template, metavar="FILE"
    )

    def __post_init__(self) -> None:
        check_settings(self)
