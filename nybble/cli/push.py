"""`nybble push`."""

from typing import Annotated, Any

from typer import Argument, Option

from nybble import pushing
from nybble.cli.flags import with_flags


@with_flags(*pushing.PUSH_SETTINGS)
def push(
    folder: Annotated[str, Argument(metavar="FOLDER", help="The output of `nybble quantize` or `nybble export`.")],
    repo_id: Annotated[str, Argument(metavar="OWNER/NAME", help="The repository on the Hub.")],
    private: Annotated[
        bool | None, Option("--private/--public", help="Who can see a new repository. Default: private.")
    ] = None,
    **settings: Any,
) -> None:
    """Upload a checkpoint or an export to the Hugging Face Hub, with the token of HF_TOKEN or `hf auth login`."""
    print(pushing.push(folder, repo_id, private=private, **settings))
