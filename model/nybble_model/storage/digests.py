"""Digests of a model's files: of their bytes, or of their meaning, which saving a file again does not change."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nybble_kernels.cache import cache_root
from nybble_model.errors import NybbleError
from nybble_model.progress import Stage
from nybble_model.storage.file_errors import changed_while_read, reading
from nybble_model.textfiles import read_json_object, read_text

_REMEMBERED_BYTES = 1 << 20  # a smaller file is not worth an entry in the cache
# A thread waits up to 5 ms for the GIL after each read. `hashlib.file_digest` reads too little at a time for that.
_CHUNK_BYTES = 16 << 20
_SETTLED_NS = 3_000_000_000  # some file systems keep times in steps of two seconds


class FileStamp(NamedTuple):
    """What the file system says of a file. Any write changes `ctime_ns`, and no program can set that back."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @staticmethod
    def of(path: Path) -> "FileStamp":
        """The stamp that a file has now."""
        with reading(path):
            status = path.stat()
        return FileStamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def bytes_digest(path: Path, hashing: Stage | None = None) -> str:
    """The SHA-256 of a file, in hex. `hashing` counts its bytes."""
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            if hashing is not None:
                hashing.advance(len(chunk))
    return digest.hexdigest()


def meaning_digest(path: Path) -> str:
    """The SHA-256 of a file in the canonical form of docs/format.md, in hex."""
    with contextlib.suppress(NybbleError):  # whoever needs a file that cannot be parsed reports that
        if path.suffix == ".json":
            return json_digest(read_json_object(path))
        if path.suffix in (".jinja", ".txt", ".tiktoken"):
            return text_digest(read_text(path).removesuffix("\n"))  # Jinja drops one final newline too
    return bytes_digest(path)


def json_digest(value: object) -> str:
    """The SHA-256 of a JSON value in its canonical form, in hex."""
    with_doubles = json.loads(json.dumps(value), parse_int=float)  # JavaScript's formatters write 10000.0 as 10000
    return text_digest(json.dumps(with_doubles, sort_keys=True, separators=(",", ":")))


def text_digest(text: str) -> str:
    """The SHA-256 of a text in UTF-8, in hex."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def remembered_digest(path: Path, digest_of: Callable[..., str], *arguments: object) -> str:
    """A digest of a file that may take minutes to read. The cache keeps it while the file's stamp stays the same.

    `digest_of` is given the path and the `arguments`, which must not change its result.
    """
    stamp = FileStamp.of(path)
    is_settled = time.time_ns() - stamp.ctime_ns > _SETTLED_NS  # or another write could leave the same stamp
    if stamp.size < _REMEMBERED_BYTES or not is_settled:
        return digest_of(path, *arguments)

    name = Path("digests", text_digest(repr((digest_of.__name__, str(path.resolve()), tuple(stamp)))))
    with contextlib.suppress(OSError, ValueError):
        remembered = (cache_root() / name).read_text()
        if len(bytes.fromhex(remembered)) == hashlib.sha256().digest_size:  # another process may be writing it
            return remembered
    digest = digest_of(path, *arguments)
    if FileStamp.of(path) != stamp:
        raise changed_while_read(path)
    with contextlib.suppress(OSError):  # without a cache, the file is read each time
        (cache_root() / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_root() / name).write_text(digest)
    return digest
