"""Makes a model's folder or file appear whole or not at all, without replacing or deleting anybody else's files."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from nybble_model.errors import NybbleError
from nybble_model.storage.checkpoint_files import checkpoint_entries
from nybble_model.storage.file_errors import writing
from nybble_model.storage.folder import MANIFEST, list_files

JOURNAL = "journal.json"  # a staging folder that has one holds work that can be resumed

_STAGING = ".nybble-partial"
_LOCK = ".lock"
_MOVING = "moving.json"  # lists the files that are being moved into an existing folder
_REPLACED = "replaced"  # holds the earlier checkpoint until the new one has taken its place
_PUBLISHED_LAST = ("config.json", MANIFEST)  # no reader opens a folder without them


class OutputTakenError(NybbleError):
    """The output folder already holds something, or another process is writing it."""


class UnfinishedWorkError(NybbleError):
    """The staging folder holds the work of another command, which going on would destroy."""

    @staticmethod
    def at(staging: Path, cause: str) -> "UnfinishedWorkError":
        """The error with its remedies."""
        remedy = f"Repeat that run's command to finish it, choose another -o, or delete {staging} to start over."
        return UnfinishedWorkError(cause, remedy)


@contextlib.contextmanager
def staged_folder(
    output: Path, *, resumable: bool = False, private: bool = False, overwrite: bool = False
) -> Iterator[Path]:
    """A hidden folder whose files become `output`, which must be absent or empty, if the block succeeds.

    Once it holds a `JOURNAL`, it outlives any failure, and only a `resumable` block may go on in it. Otherwise it
    starts empty and is removed on failure. Only its owner may read what is `private`. With `overwrite`, the output
    may hold a nybble checkpoint, which stays as it is until the block has succeeded.
    """
    check_output(output, overwrite=overwrite)  # so that no lock file is put in a folder that is in use
    with writing(output):
        staging = _staging_of(output)
    with _locked(staging, output):
        with writing(output):
            _prepare(staging, output, resumable=resumable, private=private, overwrite=overwrite)
        try:
            yield staging
            with writing(output):
                _publish(staging, output, private=private, overwrite=overwrite)
        except BaseException as error:
            _clean_up(staging, output, error)
            raise


@contextlib.contextmanager
def staged_file(output: Path, name: str, *, resumable: bool = False) -> Iterator[Path]:
    """Like `staged_folder`, but only the hidden folder's file `name` is kept, as `output`, which must be absent."""
    check_output_file(output)
    with writing(output):
        staging = _staging_of(output)
    with _locked(staging, output):
        with writing(output):
            _prepare(staging, output, resumable=resumable, private=False, overwrite=False)
        try:
            yield staging
            with writing(output):
                with (staging / name).open("rb") as file:
                    os.fsync(file.fileno())
                check_output_file(output)
                (staging / name).rename(output)
                shutil.rmtree(staging)
        except BaseException as error:
            _clean_up(staging, output, error)
            raise


def check_output_file(output: Path) -> None:
    """Raise NybbleError if `staged_file` would refuse the output."""
    if os.path.lexists(output):
        raise OutputTakenError(f"{output} already exists.", "Delete it, or choose another -o.")


def check_output(output: Path, *, overwrite: bool = False) -> None:
    """Raise NybbleError if `staged_folder` is sure to refuse the output, so that a job can tell before slow work."""
    with writing(output):
        staging = _staging_of(output)
        if not staging.exists():
            _refuse_used_output(output, staging, overwrite=overwrite)


def refuse_unfinished(output: Path) -> None:
    """Raise NybbleError if a folder has no model yet because its quantization has not ended."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # the caller reports a path that is of no use
        if not (output / "config.json").exists() and (_staging_of(output) / JOURNAL).exists():
            cause = f"{output} belongs to an unfinished `nybble quantize`."
            raise NybbleError(cause, "Wait for that run, or repeat its command if it has stopped.")


def _staging_of(output: Path) -> Path:
    """Inside an existing folder, which may be a mount point, unless the work began before that folder was made."""
    whole_path = output.resolve()
    beside = whole_path.parent / f".{whole_path.name}{_STAGING}"
    return output / _STAGING if output.is_dir() and not beside.exists() else beside


@contextlib.contextmanager
def _locked(staging: Path, output: Path) -> Iterator[None]:
    """Keep other processes out of the staging folder, with a lock file beside it."""
    path = staging.with_name(staging.name + _LOCK)
    with writing(output):
        try:
            held = filelock.FileLock(path).acquire(blocking=False)  # it also makes the folders above
        except filelock.Timeout:
            raise OutputTakenError(f"Another process is writing {output}.", "Wait, or choose another -o.") from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()  # while it is held, so that nobody else has locked the file that goes


def _prepare(staging: Path, output: Path, *, resumable: bool, private: bool, overwrite: bool) -> None:
    """Make the staging folder, with the last attempt's work if that can be resumed, and otherwise empty."""
    if staging.is_symlink():
        raise NybbleError(f"{staging} is a link, where nybble keeps unfinished work.", "Remove the link.")
    _take_back(staging, output)
    _refuse_used_output(output, staging, overwrite=overwrite)  # the lock's last holder may have finished
    if (staging / JOURNAL).exists():
        if not resumable:
            raise UnfinishedWorkError.at(staging, f"{output} belongs to an unfinished `nybble quantize`.")
        return
    if staging.exists():
        shutil.rmtree(staging)
    staging.mkdir(mode=0o700 if private else 0o777)


def _refuse_used_output(output: Path, staging: Path, *, overwrite: bool) -> None:
    if not os.path.lexists(output):
        return
    if not output.is_dir():
        raise OutputTakenError(f"{output} already exists and is not an empty folder.", "Choose another -o.")
    others = list_files(output) - {_STAGING, _STAGING + _LOCK, "lost+found"}
    earlier = checkpoint_entries(output)
    if overwrite and earlier:
        others -= earlier
    if not others:
        return
    if overwrite and earlier:
        cause = f"{output} holds {min(others)!r}, which is not part of its checkpoint, so it is not overwritten."
        raise OutputTakenError(cause, "Move that out of the folder, or choose another -o.")
    cause = f"{output} already exists and is not an empty folder: it holds {min(others)!r}."
    if overwrite:
        raise OutputTakenError(cause, "--overwrite replaces only a nybble checkpoint. Choose another -o.")
    if earlier:
        remedy = "Choose another -o. `nybble quantize` can replace a checkpoint, with --overwrite or overwrite=True."
        raise OutputTakenError(cause, remedy)
    if (staging / JOURNAL).exists():
        raise OutputTakenError(cause, "Move what is not hidden out of it, and the unfinished run there resumes.")
    raise OutputTakenError(cause, "Give -o a new or an empty folder.")


def _publish(staging: Path, output: Path, *, private: bool, overwrite: bool) -> None:
    for path in staging.rglob("*"):
        if private:
            path.chmod(path.stat().st_mode & 0o700)
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    if not os.path.lexists(output):
        staging.rename(output)
        (output / JOURNAL).unlink(missing_ok=True)
        return

    names = list_files(staging) - {JOURNAL}
    in_order = sorted(names.difference(_PUBLISHED_LAST)) + [name for name in _PUBLISHED_LAST if name in names]
    (staging / _MOVING).write_text(json.dumps({name: _mark(staging / name) for name in in_order}))
    if overwrite:
        _set_aside(output, staging / _REPLACED)
    for name in in_order:
        if os.path.lexists(output / name):
            _take_back(staging, output)
            cause = f"{output / name} was put there during the run, and the model has a file of that name."
            raise NybbleError(cause, "Move it out of the folder.")
        shutil.move(staging / name, output / name)
    shutil.rmtree(staging)


def _set_aside(output: Path, aside: Path) -> None:
    """Move an earlier checkpoint out of the way, starting with the files by which readers know it."""
    aside.mkdir(exist_ok=True)
    for name in sorted(checkpoint_entries(output), key=lambda name: name not in _PUBLISHED_LAST):
        shutil.move(output / name, aside / name)


def _take_back(staging: Path, output: Path) -> None:
    """Undo a `_publish` that stopped halfway. A file that is not as it was moved has become somebody else's."""
    if not (staging / _MOVING).is_file() or list_files(staging).isdisjoint(_PUBLISHED_LAST):
        return
    try:
        marks = json.loads((staging / _MOVING).read_text())
    except ValueError:  # it was cut short, so nothing had been moved
        marks = {}
    for name in marks.keys() & list_files(output) - list_files(staging):
        if _mark(output / name) == marks[name]:
            shutil.move(output / name, staging / name)
    if (staging / _REPLACED).is_dir():
        for name in list_files(staging / _REPLACED) - list_files(output):
            shutil.move(staging / _REPLACED / name, output / name)
        (staging / _REPLACED).rmdir()
    (staging / _MOVING).unlink()


def _mark(path: Path) -> list[int]:
    """What moving a file leaves as it is, and writing to it does not."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _clean_up(staging: Path, output: Path, error: BaseException) -> None:
    """After a failure, discard the work, or say in the error that it is kept."""
    if not os.path.lexists(staging / JOURNAL):
        _discard(staging, output)
    elif type(error) is NybbleError:
        kept = f"The finished layers are kept in {staging}, and the same command resumes."
        raise NybbleError(error.cause, f"{error.remedy} {kept}") from None


def _discard(staging: Path, output: Path) -> None:
    with contextlib.suppress(OSError):  # the error that led here says more
        _take_back(staging, output)
        shutil.rmtree(staging)
