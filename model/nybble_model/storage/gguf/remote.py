"""Reads the headers of a GGUF model on the Hub, without downloading its weights."""

import tempfile
from pathlib import Path

from nybble_model.storage.file_errors import writing
from nybble_model.storage.gguf.container import Header, parse_header
from nybble_model.storage.gguf.header import GgufModel, join_parts
from nybble_model.storage.snapshots import Snapshot

_FIRST_BYTES = 1 << 20  # enough for a part without the vocabulary


def read_remote_model(snapshot: Snapshot, parts: list[str]) -> GgufModel:
    """The model in those files of a snapshot. Raises RangeError if the Hub does not give parts of them."""
    names = {Path(f"{snapshot.name}/{part}"): part for part in parts}  # by the path that errors show

    def read_bytes(path: Path, start: int, count: int) -> bytes:
        return snapshot.read_range(names[path], start, count).data

    return join_parts({path: _fetch_header(snapshot, part, path) for path, part in names.items()}, read_bytes)


def _fetch_header(snapshot: Snapshot, name: str, path: Path) -> Header:
    """A header does not state its length, so the bytes are doubled until they hold it."""
    with writing(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile(prefix="nybble-") as beginning:
        header = None
        while header is None:
            num_fetched = beginning.tell()
            piece = snapshot.read_range(name, num_fetched, max(num_fetched, _FIRST_BYTES))
            beginning.write(piece.data)
            beginning.flush()
            header = parse_header(Path(beginning.name), path, piece.file_size)
    return header
