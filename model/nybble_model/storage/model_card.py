"""A model card as the Hub reads it: README.md, with metadata in YAML above the Markdown."""

import datetime
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from nybble_model.errors import NybbleError, first_line
from nybble_model.storage.file_errors import writing
from nybble_model.textfiles import read_text

log = logging.getLogger(__name__)

CARD = "README.md"
LICENCE_KEYS = ("license", "license_name", "license_link")

_METADATA = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class ModelCard:
    """The metadata and the text of a README.md."""

    metadata: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    @property
    def licence(self) -> dict[str, Any]:
        """The part of the metadata that states the licence."""
        return {key: self.metadata[key] for key in LICENCE_KEYS if self.strings(key)}

    def strings(self, key: str) -> list[str]:
        """A value that may be one string or a list of them. Anything else gives none."""
        value = self.metadata.get(key)
        values: list[Any] = [value]
        if isinstance(value, list):  # in which YAML reads a tag such as 2025 as a number
            values = [str(each) if isinstance(each, int | float | datetime.date) else each for each in value]
        return values if all(isinstance(each, str) and each for each in values) else []

    def to_bytes(self) -> bytes:
        """The contents of its file."""
        metadata = yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True, width=1000)
        return f"---\n{metadata}---\n\n{self.text.strip()}\n".encode(errors="replace")


def read_card(folder: Path) -> ModelCard:
    """A folder's card, which is empty if it has none."""
    path = folder / CARD
    if not path.is_file():
        return ModelCard()
    text = read_text(path)
    found = _METADATA.match(text)
    if found is None:
        return ModelCard(text=text)
    remedy = "Correct the YAML between its first two lines of ---."
    try:
        metadata = yaml.safe_load(found[1]) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise NybbleError(f"The metadata in {path} cannot be read: {first_line(error)}.", remedy) from None
    if not isinstance(metadata, dict):
        raise NybbleError(f"The metadata in {path} is not a mapping of keys to values.", remedy)
    return ModelCard(metadata, text[found.end() :])


def read_source_card(folder: Path) -> ModelCard:
    """The card of a model that another is made from. A fault in it must not cost the user that work."""
    try:
        return read_card(folder)
    except NybbleError as error:
        log.warning("%s The new model card names no licence.", error.cause)
        return ModelCard()


def write_card(folder: Path, card: ModelCard) -> None:
    """Write a folder's README.md."""
    with writing(folder / CARD):
        (folder / CARD).write_bytes(card.to_bytes())
