"""The API keys that a server accepts: those of --api-key, and those of a file that is reread while it runs."""

import hashlib
import hmac
import logging
import re
import stat
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from nybble_model.errors import NybbleError
from nybble_model.textfiles import read_text
from nybble_server.config import HttpConfig

log = logging.getLogger(__name__)

KeyFault = Literal["missing", "wrong"]

POLL_INTERVAL_S = 0.5
MAX_FILE_BYTES = 256 << 10

_COMMENT = re.compile(r"(^|\s)#.*")
# Visible ASCII, but nothing that would be a sign of a list or a quoted value, and so of another key than was meant.
_KEY = re.compile(r"""((?![,;"'])[!-~])+""")


class KeyFile:
    """A file of keys, one a line. No message of this class quotes it.

    A change counts once two polls in a row have read the same text, so that a file is not used while it is written.
    While the file is unusable, the keys that it last held stay valid.
    """

    def __init__(self, path: Path) -> None:
        """Raises NybbleError unless the file holds a key."""
        self._path = path  # not resolved: Kubernetes updates a Secret by swapping a link
        text = self._read()
        self._keys = self._parse(text)
        if not self._keys:
            raise NybbleError(f"The key file {path} holds only comments.", "Add a key, on a line of its own.")
        self.digests = _digests(self._keys)
        self.fault: str | None = None  # why the file is unusable now
        self._polled_text: str | None = text

    def watch(self) -> None:
        """Poll from now on. A thread does it, so that a stalled disk holds up no request."""

        def poll_forever() -> None:
            while True:
                time.sleep(POLL_INTERVAL_S)
                self.poll()

        threading.Thread(target=poll_forever, name="key file", daemon=True).start()

    def poll(self) -> None:
        """Read the file, and take its keys if they have settled."""
        earlier_text = self._polled_text
        self._polled_text = None
        try:
            self._polled_text = self._read()
            if self._polled_text == earlier_text:
                self._accept(self._polled_text)
        except NybbleError as error:
            if str(error) != self.fault:
                log.error("%s Until then, its earlier keys stay valid.", error)
            self.fault = str(error)

    def _accept(self, text: str) -> None:
        keys = self._parse(text)
        if keys == self._keys and self.fault is None:
            return
        if keys and text.endswith(keys[-1]) and self._is_cut_short(keys[-1]):
            cause = f"The key file {self._path} ends in the middle of one of its earlier keys."
            raise NybbleError(cause, "Write it again. If the shorter key is meant, put a line break after it.")
        self._keys = keys
        self.digests = _digests(keys)
        self.fault = None
        log.info("Reread the key file %s. Keys in it: %d.", self._path, len(keys))

    def _is_cut_short(self, key: str) -> bool:
        """A write that failed halfway, as on a full disk, would leave a key that is short enough to guess."""
        return key not in self._keys and any(earlier.startswith(key) for earlier in self._keys)

    def _read(self) -> str:
        try:
            status = self._path.stat()
        except OSError as error:
            cause = f"Cannot read the key file {self._path}: {error.strerror}."
            raise NybbleError(cause, "Check the path and its permissions.") from None
        if not stat.S_ISREG(status.st_mode):  # a pipe could be read only once
            raise NybbleError(
                f"The key file {self._path} is not a regular file.", "Give a file with a key on each line."
            )
        if status.st_size > MAX_FILE_BYTES:
            cause = f"The key file {self._path} is larger than {MAX_FILE_BYTES >> 10} KiB."
            raise NybbleError(cause, "Give a file with a key on each line.")
        return read_text(self._path)

    def _parse(self, text: str) -> list[str]:
        """A file with only comments has no keys, on purpose. A blank one is what a failed command leaves."""
        if not text.strip():
            raise NybbleError(f"The key file {self._path} is empty.", "Write a key on each line.")
        keys = []
        for number, line in enumerate(text.split("\n"), start=1):
            key = _COMMENT.sub("", line).strip()
            if not key:
                continue
            if not _KEY.fullmatch(key):
                raise NybbleError(
                    f"Line {number} of the key file {self._path} is not one key.",
                    "Write each on a line of its own, in ASCII, without spaces, quotation marks, commas or semicolons. "
                    "Start a comment with #.",
                )
            keys.append(key)
        return keys


class ApiKeys:
    """All keys of a server that has some. If none is left, it refuses everyone."""

    def __init__(self, fixed_keys: Iterable[str], file: KeyFile | None) -> None:
        self._fixed_digests = _digests(fixed_keys)
        self.file = file

    @property
    def digests(self) -> frozenset[bytes]:
        """Those of the keys that are valid now."""
        if self.file is None:
            return self._fixed_digests
        return self._fixed_digests | self.file.digests

    def find_fault(self, headers: Mapping[str, str]) -> KeyFault | None:
        """Why a request with these headers is refused, or None if it has a valid key."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        values = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        offered = [_digest(value.encode("latin-1")) for value in values if value.strip()]
        if not offered:
            return "missing"
        # Every key is compared, so that the time does not tell which one matched.
        matches = [hmac.compare_digest(valid, digest) for valid in self.digests for digest in offered]
        return None if any(matches) else "wrong"


def load_keys(config: HttpConfig) -> ApiKeys | None:
    """A server's keys, which follow its key file from now on. None for a server that needs no key."""
    if not config.needs_key:
        return None
    fixed_keys = config.api_key or ()
    if config.api_key_file is None:
        return ApiKeys(fixed_keys, None)
    file = KeyFile(config.api_key_file)
    file.watch()
    return ApiKeys(fixed_keys, file)


def _digests(keys: Iterable[str]) -> frozenset[bytes]:
    return frozenset(_digest(key.encode(errors="surrogateescape")) for key in keys)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away a key's."""
    return hashlib.sha256(key.strip()).digest()
