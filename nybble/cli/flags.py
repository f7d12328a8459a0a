"""Turns declared settings into a command's flags."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Argument, Option

from nybble_model.settings import Setting, keyword_parameter, wrap_with_settings

Command = Callable[..., None]

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A folder, or a Hugging Face Hub id.")]
OutputOption = Annotated[Path, Option("--output", "-o", help="The folder to write. It must be absent or empty.")]
JsonOption = Annotated[bool, Option("--json", help="Print all of the result, as JSON.")]


def with_flags(*settings: Setting, from_environment: Collection[Setting] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**settings` one flag for each setting.

    The command receives all of them, converted and checked. A setting in `from_environment` whose flag is left out
    is read from its NYBBLE_* variable.
    """

    def decorate(command: Command) -> Command:
        parameters = [_typer_parameter(setting, setting in from_environment) for setting in settings]
        return wrap_with_settings(command, settings, parameters)

    return decorate


def _typer_parameter(setting: Setting, from_environment: bool) -> inspect.Parameter:
    """The parameter from which Typer makes this setting's flag."""
    flag = setting.flag
    if setting.default is True:
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
    option = Option(
        flag,
        *setting.aliases,
        help=setting.help,
        metavar=setting.metavar,
        envvar=setting.variable if from_environment else None,
        show_envvar=False,
        show_default=setting.default not in ("", ()),
    )
    return keyword_parameter(setting.name, Annotated[_flag_type(setting), option], setting.default)


def _flag_type(setting: Setting) -> Any:
    if get_origin(setting.type) is tuple:
        return list[str]  # the flag may be repeated
    if setting.convert is not None:
        return str
    return setting.type
