"""Decides whether a model's name means a GGUF model, and which one of a folder or a Hub repository."""

import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from nybble_model.architecture.overrides import Overrides
from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_model.storage.companions import is_tokenizer_file
from nybble_model.storage.folder import weight_candidates
from nybble_model.storage.gguf.file_names import choose_model, model_files, part_names
from nybble_model.storage.snapshots import RangeError, Snapshot

log = logging.getLogger(__name__)

_TAGGED = re.compile(r"(?P<place>.+):(?P<tag>[\w.-]+)")
_OLLAMAS_DEFAULT_TAG = "latest"


class GgufNotDownloadedError(NybbleError):
    """Only a model's settings were asked for, and it is a GGUF model that the cache lacks."""


class GgufChoice:
    """The choice for one name: a file, or a folder or a Hub id with perhaps a tag, as in `owner/repo:Q4_K_M`.

    Without a tag, a place that also has the model in Hugging Face format stands for that.
    """

    def __init__(
        self, name: str, *, is_allowed: bool, may_download: bool = True, is_for_tokenizer: bool = False
    ) -> None:
        tagged = None if os.path.lexists(Path(name).expanduser()) else _TAGGED.fullmatch(name)
        self.place = name if tagged is None else tagged["place"]
        self._name = name
        self._tag = None if tagged is None or tagged["tag"] == _OLLAMAS_DEFAULT_TAG else tagged["tag"]
        self._is_allowed = is_allowed
        self._may_download = may_download
        self._is_for_tokenizer = is_for_tokenizer
        self._chosen: str | None = None

    def first_part(self, file: Path) -> Path:
        """The first file of the model that this one belongs to. A link keeps its name, by which the others go."""
        self._check_allowed()
        if self._tag is not None:
            raise NybbleError(f"{self.place} is one file, so :{self._tag} has nothing to choose from.", "Leave it out.")
        first = file.parent.resolve() / part_names(file.name)[0]
        return first if first.is_file() else first.with_name(file.name)  # reading it then names the missing part

    def refuse_missing_file(self) -> None:
        """Raise NybbleError if the name, which is no path here, can only have meant a file."""
        is_like_hub_id = re.fullmatch(r"\w[^/]*/[^/]+", self.place) is not None
        if self.place.lower().endswith(".gguf") and not is_like_hub_id:
            raise NybbleError(f"There is no file {self.place}.", "Check the path. A Hub model is owner/repo:TAG.")

    def choose(self, available: Collection[str]) -> str | None:
        """Choose among a place's files. None if the name does not mean a GGUF model."""
        has_own_files = weight_candidates(available)
        if self._is_for_tokenizer:
            has_own_files = list(filter(is_tokenizer_file, available))
        self._chosen = None
        if self._tag is not None or (model_files(available) and not has_own_files):
            self._check_allowed()
            self._chosen = choose_model(available, self._tag, self.place)
        return self._chosen

    def fetch(self, snapshot: Snapshot, overrides: Overrides | None = None) -> bool:
        """If the name means one of the snapshot's GGUF models, download that and return True.

        One that is unsupported, with `overrides` applied to its config, is refused first.
        """
        if self._tag is not None and snapshot.is_offline and not snapshot.is_listed:
            try:
                self.choose(snapshot.files)
            except NybbleError:  # the Hub may well have it
                raise snapshot.lacking(f"file tagged {self._tag}", "") from None
        chosen = self.choose(snapshot.files)
        if chosen is None:
            return False
        parts = part_names(chosen)
        for part in parts:
            if part not in snapshot.files:
                raise snapshot.lacking(part, "Use a repository that has all the parts of the model.")
        if all((snapshot.path / part).is_file() for part in parts):
            return True
        if not self._may_download:
            cause = f"{self._name} is a GGUF model, which cannot be opened without downloading its weights."
            remedy = f"Run `nybble inspect {self._name}` with no flags, which downloads them."
            raise GgufNotDownloadedError(cause, remedy)
        if not snapshot.is_offline and not self._is_for_tokenizer:
            _check_on_hub(snapshot, parts, overrides)
        snapshot.fetch_weights(parts)
        return True

    def within(self, folder: Path) -> Path:
        """The file that was last chosen among a folder's, or else the folder."""
        if self._chosen is None:
            return folder
        if not (folder / self._chosen).is_file():
            raise NybbleError(f"{folder / self._chosen} is missing.", "Download or copy all the model's files again.")
        return folder / self._chosen

    def _check_allowed(self) -> None:
        if not self._is_allowed:
            raise NybbleError(
                f"{self._name} is in the GGUF format, which nybble serves and measures only as it is.",
                "For anything else, use the Hugging Face model that it was made from.",
            )


def _check_on_hub(snapshot: Snapshot, parts: list[str], overrides: Overrides | None) -> None:
    from nybble_model.storage.gguf.checks import check_model  # the gguf package is slow to import
    from nybble_model.storage.gguf.remote import read_remote_model

    try:
        with stage("Checking the model's header"):
            check_model(read_remote_model(snapshot, parts), overrides)
    except RangeError as error:
        log.warning("The header of %s cannot be read alone (%s), so it is checked once downloaded.", parts[0], error)
