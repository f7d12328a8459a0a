"""Names a rank's file in the weight cache by all that its bytes depend on, without reading any weight."""

import hashlib
import re
import time
from functools import cache
from pathlib import Path
from types import ModuleType

import msgspec

import nybble_kernels
import nybble_model
import nybble_server
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.sharding import Shard
from nybble_model.storage.content import ModelContent
from nybble_model.storage.digests import FileStamp, text_digest
from nybble_model.storage.folder import as_hub_model

_FINE_TICK_S = 0.02  # of the clock that stamps files
_COARSE_TICK_S = 2.0  # on a file system whose stamps are whole seconds


def model_prefix(checkpoint: Checkpoint) -> str:
    """What the names of all files of the model at that path begin with."""
    path = checkpoint.folder.resolve()
    hub_model = as_hub_model(path)
    label = checkpoint.folder.name if hub_model is None else Path(hub_model.name).name
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', label)[:50]}-{text_digest(str(path))[:8]}-"


def file_name(checkpoint: Checkpoint, shard: Shard, native: ModuleType) -> str:
    """MODEL-VARIANT-KEY. Variants may be wanted side by side, whereas a new key makes the old one's file stale."""
    variant = text_digest(repr((shard, native.__name__, checkpoint.config)))
    stamps = ModelContent(checkpoint.folder).weight_stamps
    _wait_until_settled(list(stamps.values()))
    # A device's number may change with each mount.
    files = [(name, stamp._replace(device=0)) for name, stamp in stamps.items()]
    settings = checkpoint.source.quantization, msgspec.json.encode(checkpoint.manifest)
    key = text_digest(repr((files, settings, _build_digest(native))))
    return f"{model_prefix(checkpoint)}{variant[:12]}-{key[:24]}"


def _wait_until_settled(stamps: list[FileStamp]) -> None:
    """A second write within one tick of the clock would leave a file's stamp as it is."""
    newest_ns = max(stamp.ctime_ns for stamp in stamps)
    tick_s = _FINE_TICK_S if newest_ns % 10**9 else _COARSE_TICK_S
    age_s = max(0, time.time_ns() - newest_ns) / 1e9
    time.sleep(max(0.0, tick_s - age_s))


@cache
def _build_digest(native: ModuleType) -> str:
    """Of the kernels, and of the code that reads, cuts and checks weights. A version misses a checkout's changes."""
    paths = [Path(str(native.__file__))]
    for package in (nybble_kernels, nybble_model, nybble_server):
        paths += sorted(Path(str(package.__file__)).parent.rglob("*.py"))
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
