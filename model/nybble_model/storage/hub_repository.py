"""A model repository on the Hub that we write to, through huggingface_hub. No error of it shows the token."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from nybble_model.errors import NybbleError, first_line
from nybble_model.progress import stage

_TIMEOUT_S = 30
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."

FileContent = Path | bytes


def check_repo_id(name: str, repo_id: object) -> None:
    """Raise NybbleError unless an argument is a Hub id with an owner."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if isinstance(repo_id, str) and "/" in repo_id:
        with contextlib.suppress(ValueError):
            validate_repo_id(repo_id)
            return
    # The value is not shown, as a token may have been given in its place.
    raise NybbleError(f"{name} is not a Hub id.", "Write it as owner/name, in letters, digits, '-', '_' and '.'.")


def find_token(given: str | None) -> str:
    """The token that was given, or else the one of HF_TOKEN or `hf auth login`."""
    from huggingface_hub import get_token

    token = (get_token() or "") if given is None else given
    token = token.strip()
    if not token:
        raise NybbleError("Pushing needs a Hugging Face token, and none is set.", _LOG_IN)
    if not re.fullmatch(r"[!-~]+", token):  # the HTTP client's own error would quote it
        raise NybbleError("The Hugging Face token holds a space, or a character that no token has.", "Copy it again.")
    return token


class HubRepository:
    """A repository as it was when this was made. It need not exist."""

    def __init__(self, repo_id: str, token: str) -> None:
        from huggingface_hub import HfApi

        self.id = repo_id
        self._token = token
        self._api = HfApi(token=token, library_name="nybble")
        self.url = f"{self._api.endpoint}/{repo_id}"
        self.exists = False
        self.is_private = False
        self.files: set[str] = set()
        self._commit: str | None = None
        self._look()

    def create(self, *, private: bool) -> None:
        """Make the repository. It fails if somebody else has made it meanwhile."""
        with self._explained("create"):
            self._api.create_repo(self.id, private=private)
        self._look()

    def download(self, names: Collection[str], folder: Path) -> None:
        """Put those of these small files that the repository has into a folder."""
        with self._explained("read"):
            for name in sorted(self.files.intersection(names)):
                self._api.hf_hub_download(self.id, name, revision=self._commit, local_dir=folder)

    @contextlib.contextmanager
    def committing(self, files: Mapping[str, FileContent], deleted: Collection[str], message: str) -> Iterator[None]:
        """Upload the large files, run the block, and then add and delete all in one commit.

        Until that commit the repository is as it was. It fails if another has come in between.
        """
        from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete

        sizes = {name: len(data) if isinstance(data, bytes) else data.stat().st_size for name, data in files.items()}
        operations: list[CommitOperation] = []
        with self._explained("upload to"), stage("Uploading", sum(sizes.values()), "bytes") as upload:
            for name, data in files.items():
                addition = CommitOperationAdd(name, data)
                self._api.preupload_lfs_files(self.id, [addition], free_memory=False)
                operations.append(addition)
                upload.advance(sizes[name])
        yield
        operations += [CommitOperationDelete(name) for name in sorted(deleted)]
        with self._explained("commit to"), stage("Committing"):
            self._api.create_commit(self.id, operations, commit_message=message, parent_commit=self._commit)
        if ".gitignore" in self.files:  # the client leaves out what that matches, and does not say so
            self._check_has(files)

    def _check_has(self, names: Collection[str]) -> None:
        self._look()
        missing = set(names) - self.files
        if missing:
            cause = f"The Hub did not keep {min(missing)} in {self.id}."
            raise NybbleError(cause, "Remove what matches it from the repository's .gitignore, and push again.")

    def _look(self) -> None:
        from huggingface_hub.errors import RepositoryNotFoundError

        with self._explained("read"), contextlib.suppress(RepositoryNotFoundError):
            info = self._api.model_info(self.id, timeout=_TIMEOUT_S)
            self.exists = True
            self.is_private = bool(info.private)
            self.files = {file.rfilename for file in info.siblings or []}
            self._commit = info.sha

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        """A block that calls the Hub, without the client's own progress bars."""
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        had_bars = not are_progress_bars_disabled()
        if had_bars:
            disable_progress_bars()
        try:
            yield
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            reason, remedy = _explain(error.__cause__ if type(error) is RuntimeError and error.__cause__ else error)
            raise NybbleError(f"Could not {action} {self.id}: {reason.replace(self._token, '***')}.", remedy) from None
        finally:
            if had_bars:
                enable_progress_bars()


def _explain(error: BaseException) -> tuple[str, str]:
    """The reason for a failed call, and its remedy."""
    from huggingface_hub.errors import HfHubHTTPError

    if not isinstance(error, HfHubHTTPError):
        return first_line(error), "Check the connection and HF_HUB_OFFLINE, and push again."
    status = error.response.status_code
    reason = f"the Hub answered HTTP {status}"
    if error.server_message:
        reason += f" ({' '.join(error.server_message.split())[:300].rstrip('.')})"
    if status in (401, 403):
        return reason, f"Check the owner's name. {_LOG_IN}"
    if status in (409, 412):
        return (
            reason,
            "It was made or changed during the push, or your token cannot see it. Look at it, and push again.",
        )
    return reason, "Push again. What has been uploaded is not sent twice."
