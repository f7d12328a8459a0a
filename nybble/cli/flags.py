"""Turns declared settings into a command's flags."""

import inspect
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, CallbackParam, Context, Option

from nybble_model.settings import Setting, check_not_blank, keyword_parameter, wrap_with_settings

Command = Callable[..., None]


def _refuse_blank(parameter: CallbackParam, value: object) -> object:
    """Refuse an empty argument, which is what a shell makes of an unset variable or a failed command."""
    check_not_blank(parameter.opts[0] if parameter.opts[0].startswith("-") else str(parameter.metavar), value)
    return value


def _refuse_blank_variable(context: Context, parameter: CallbackParam, value: object) -> object:
    """Refuse an empty variable too, which Typer would take for an unset one, unless a flag overrules it."""
    source = context.get_parameter_source(str(parameter.name))
    if source is not None and source.name == "COMMANDLINE":
        return _refuse_blank(parameter, value)
    variable = str(parameter.envvar)
    check_not_blank(variable, os.environ.get(variable))
    if parameter.multiple and variable in os.environ:
        return [os.environ[variable]]  # one value, which Typer would split at its spaces
    return value


def _parse_output(text: str) -> Path:
    check_not_blank("--output", text)  # as a path, it would be the working folder
    return Path(text)


ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A folder or a Hugging Face Hub id, or for some commands a GGUF file.",
        callback=_refuse_blank,
    ),
]
OutputOption = Annotated[
    Path,
    Option(
        "--output", "-o", metavar="PATH", parser=_parse_output, help="The folder to write. It must be absent or empty."
    ),
]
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
    if setting.default is True or (setting.default is False and from_environment):
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
    option = Option(
        flag,
        *setting.aliases,
        help=setting.help,
        metavar=setting.metavar,
        envvar=setting.variable if from_environment else None,
        callback=_refuse_blank_variable if from_environment else _refuse_blank,
        show_envvar=False,
        show_default=setting.default not in ("", ()),
    )
    return keyword_parameter(setting.name, Annotated[_flag_type(setting), option], setting.default)


def is_repeatable(setting: Setting) -> bool:
    """Whether the setting's flag takes several values."""
    return any(get_origin(option) is tuple for option in (setting.type, *get_args(setting.type)))


def _flag_type(setting: Setting) -> Any:
    if is_repeatable(setting):
        return list[str]
    if setting.convert is not None:
        return str
    return setting.type
