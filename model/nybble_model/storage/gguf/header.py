"""A GGUF model as its headers describe it, whether it is in one file or split over several."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError
from nybble_model.storage.digests import FileStamp
from nybble_model.storage.file_errors import reading
from nybble_model.storage.gguf.container import DOWNLOAD_AGAIN, Header, Strings, TensorEntry, read_header
from nybble_model.storage.gguf.file_names import part_names


@dataclass(frozen=True, kw_only=True)
class GgufModel:
    """The metadata and the tensors of all of a model's files."""

    path: Path  # of the first
    metadata: Config
    tensors: dict[str, TensorEntry]
    read_bytes: Callable[[Path, int, int], bytes]  # from one of the files: a start and a count
    stamps: dict[Path, FileStamp]  # of each local file, when its header was read

    @cached_property
    def architecture_name(self) -> str:
        return self.metadata.get("general.architecture", str, "")

    def under(self, prefix: str) -> Config:
        """The metadata whose keys begin with that prefix and a dot, without them."""
        fields = self.metadata.fields
        own = {key.removeprefix(f"{prefix}."): fields[key] for key in fields if key.startswith(f"{prefix}.")}
        return Config(own, f"{self.path}, under {prefix},")

    def any_layer_has(self, *names: str) -> bool:
        """Whether any layer has one of these tensors."""
        endings = tuple(f".{name}" for name in names)
        return any(name.endswith(endings) for name in self.tensors)

    def strings(self, key: str) -> list[str] | None:
        """An array of strings in the metadata, if it is there."""
        strings = self.metadata.get(key, Strings, None)
        return None if strings is None else strings.decode()


def read_model(path: Path) -> GgufModel:
    """The model that a file holds, or is a part of. Its headers are parsed only once, unless the files change."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    missing = [part.name for part in paths if not part.is_file()]
    if missing:
        others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        cause = f"{path} is one of {len(paths)} parts of a model, and {missing[0]} is missing{others}."
        raise NybbleError(cause, "Put all the parts in one folder.")
    return _read_parts(tuple((part, FileStamp.of(part)) for part in paths))


@lru_cache(maxsize=2)
def _read_parts(stamps: tuple[tuple[Path, FileStamp], ...]) -> GgufModel:
    model = join_parts({path: read_header(path) for path, _ in stamps}, _read_bytes)
    return replace(model, stamps=dict(stamps))


def _read_bytes(path: Path, start: int, count: int) -> bytes:
    with reading(path), path.open("rb") as file:
        file.seek(start)
        return file.read(count)


def join_parts(headers: dict[Path, Header], read_bytes: Callable[[Path, int, int], bytes]) -> GgufModel:
    """The model whose files, in order, have these headers."""
    all_metadata = []
    tensors: dict[str, TensorEntry] = {}
    for index, (path, header) in enumerate(headers.items()):
        all_metadata.append(Config(header.metadata, str(path)))
        _check_part(all_metadata[-1], index, len(headers))
        for entry in header.tensors:
            if entry.name in tensors:
                raise NybbleError(f"{path} holds a second tensor called {entry.name[:200]!r}.", DOWNLOAD_AGAIN)
            tensors[entry.name] = entry
    for metadata in all_metadata:
        num_stated = metadata.get("split.tensors.count", int, len(tensors))
        if len(headers) > 1 and num_stated != len(tensors):
            cause = f"{metadata.source} is part of a model of {num_stated} tensors, but the parts hold {len(tensors)}."
            raise NybbleError(cause, "Download all the parts again, from one place.")
    first_path = next(iter(headers))
    return GgufModel(path=first_path, metadata=all_metadata[0], tensors=tensors, read_bytes=read_bytes, stamps={})


def _check_part(metadata: Config, index: int, num_parts: int) -> None:
    """A file's name must agree with what it says of itself. A merged file has a count of 0."""
    stated_index = metadata.get("split.no", int, 0)
    stated_count = metadata.get("split.count", int, 1) or 1
    if (stated_index, stated_count) != (index, num_parts):
        raise NybbleError(
            f"{metadata.source} is part {stated_index + 1} of {stated_count} of a model, against what its name says.",
            f"Put all the parts in one folder, named as in NAME-{stated_index + 1:05}-of-{stated_count:05}.gguf.",
        )
