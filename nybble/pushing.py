"""`push`, which uploads a checkpoint or an export to the Hugging Face Hub. It imports torch only when called."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble_model.errors import NybbleError, check_path
from nybble_model.progress import reporting, stage
from nybble_model.settings import build_config, check_settings, setting, settings_of, with_keywords
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.hub_repository import check_repo_id, find_token
from nybble_model.storage.staging import refuse_unfinished


@dataclass(frozen=True, slots=True, kw_only=True)
class PushConfig:
    """The settings of `push`."""

    base_model: str | None = setting(
        None,
        "The original's Hub id, for the card. Default: the source, if that was on the Hub.",
        check=check_repo_id,
        metavar="OWNER/NAME",
    )
    overwrite: bool = setting(False, "Replace another model that the repository holds.")
    commit_message: str | None = setting(None, "Default: the model's name and size.")

    def __post_init__(self) -> None:
        check_settings(self)


PUSH_SETTINGS = settings_of(PushConfig)


@with_keywords(*PUSH_SETTINGS)
def push(
    folder: str | Path,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> str:
    """Upload a checkpoint or an export with its model card, in one commit, and return the repository's URL.

    private: Whether a new repository is private. Default: it is. One that exists keeps its visibility.
    token: A Hugging Face token that may write. Default: that of HF_TOKEN or `hf auth login`.
    """
    config = build_config(PushConfig, settings)
    if not isinstance(private, bool | None):
        raise NybbleError(f"private cannot be {private!r}.", "Give True or False, or leave it out.")
    if not isinstance(token, str | None):
        raise NybbleError(f"token cannot be of type {type(token).__name__}.", "Give a str, or leave it out.")
    path = _model_folder(folder)
    check_repo_id("The repository", repo_id)
    token = find_token(token)
    with reporting("Pushing", quiet=not progress):
        with stage("Importing torch"):
            from nybble_quantize.job.push import push_model

        return push_model(
            path,
            repo_id,
            token,
            private=private,
            overwrite=config.overwrite,
            base_model=config.base_model,
            commit_message=config.commit_message,
        )


def _model_folder(folder: str | Path) -> Path:
    """A folder on this machine. A mistyped one is never taken for a Hub id."""
    path = Path(check_path("folder", folder)).expanduser()
    refuse_unfinished(path)
    if not path.is_dir():
        raise NybbleError(f"There is no folder {path}.", "Give the output of `nybble quantize` or `nybble export`.")
    return resolve_model(path).path
