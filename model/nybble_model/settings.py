"""One declaration for each setting, from which its Python keyword, its flag and its environment variable come.

A setting is a field of a frozen config, and `__post_init__` calls `check_settings`:

    max_num_seqs: int = setting(64, "Sequences that run at once.", check=check_positive)

`with_keywords` gives settings to a function, `nybble.cli.flags.with_flags` gives them to a command, and
`build_config` turns the values that either receives into the config.
"""

import dataclasses
import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

from nybble_model.declared_types import check_declared_type, plain_scalar
from nybble_model.errors import NybbleError, check_choice, check_path

T = TypeVar("T")

Check = Callable[[str, Any], None]  # given a flag and its value, raises NybbleError if the value cannot work

REQUIRED: Any = inspect.Parameter.empty  # the default of a setting that has none


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """All that is known of one setting. `setting` explains the fields."""

    name: str
    type: Any
    default: Any
    help: str
    check: Check | None
    convert: Callable[[Any], Any] | None
    flag: str
    aliases: tuple[str, ...]
    metavar: str | None

    @property
    def variable(self) -> str:
        """The environment variable, in the commands that read it."""
        return "NYBBLE_" + self.flag.removeprefix("--").replace("-", "_").upper()

    def accept(self, value: Any) -> Any:
        """Convert and check a value that a user gave. Errors name the flag."""
        value = plain_scalar(value)
        if self.default != "":
            check_not_blank(self.flag, value)
        if value is not None and self.convert is not None:
            value = self._converted(value, self.convert)
        if isinstance(value, tuple):
            for item in value:
                check_not_blank(self.flag, item)
        self.validate(value)
        return value

    def accept_keyword(self, value: Any) -> Any:
        """Convert and check a value that came from Python. Errors name the keyword."""
        try:
            return self.accept(value)
        except NybbleError as error:
            raise NybbleError(error.cause.replace(self.flag, self.name, 1), error.remedy) from None

    def validate(self, value: Any) -> None:
        """Raise NybbleError unless the value has the declared type, is among its choices, and passes the check."""
        if value is None:
            if NoneType not in get_args(self.type):
                raise NybbleError(f"{self.flag} cannot be None.", "Give a value, or leave it out.")
            return
        if self.convert is None:
            check_declared_type(self.flag, value, self.type)
        for option in (self.type, *get_args(self.type)):
            if get_origin(option) is Literal:
                check_choice(self.flag, value, get_args(option))
        if self.check is not None:
            self.check(self.flag, value)

    def _converted(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        if convert in (str, Path):  # str would make a name of anything
            check_path(self.flag, value)
        try:
            converted = convert(value)
        except (TypeError, ValueError):
            check_declared_type(self.flag, value, self.type)
            raise
        check_declared_type(self.flag, converted, self.type)
        return converted


def setting(
    default: Any,
    help: str,
    *,
    check: Check | None = None,
    convert: Callable[[Any], Any] | None = None,
    flag: str | None = None,
    aliases: tuple[str, ...] = (),
    metavar: str | None = None,
    secret: bool = False,
) -> Any:
    """Declare a dataclass field as a setting. The field gives its name and its type.

    check:    judges the value alone, unless it is None. Rules between settings belong in `__post_init__`.
    convert:  turns a flag's text or a keyword's value into the field's type. It must leave its own result as it is.
    flag:     only if it is not the name with dashes.
    aliases:  other spellings of the flag.
    metavar:  what stands for the value in --help.
    secret:   keeps the value out of the config's repr.
    """
    declared = {"help": help, "check": check, "convert": convert, "flag": flag, "aliases": aliases, "metavar": metavar}
    if default is REQUIRED:
        return dataclasses.field(repr=not secret, metadata=declared)
    return dataclasses.field(default=default, repr=not secret, metadata=declared)


def check_not_blank(name: str, value: object) -> None:
    """Raise NybbleError for a text of only white space. Taking it for "unset" would, for a key, open the server."""
    if isinstance(value, str) and not value.strip():
        raise NybbleError(f"{name} is empty.", "Give it a value, or leave it out altogether.")


def number(is_valid: Callable[[Any], bool], remedy: str) -> Check:
    """A check for a number that must pass `is_valid`."""

    def check(flag: str, value: object) -> None:
        if not isinstance(value, numbers.Real) or not is_valid(value):
            raise NybbleError(f"{flag} cannot be {value!r}.", remedy)

    return check


def settings_of(config_class: Any, *names: str) -> list[Setting]:
    """The settings of a config class and of the configs nested in it: all of them, or only `names`, in that order."""
    settings = []
    for field in dataclasses.fields(config_class):
        if dataclasses.is_dataclass(field.type):
            settings += settings_of(field.type)
        elif field.metadata:
            settings.append(_setting_of(field))
    if not names:
        return settings
    by_name = {setting.name: setting for setting in settings}
    return [by_name[name] for name in names]


def check_settings(config: Any) -> None:
    """Validate each setting of a config."""
    for field in dataclasses.fields(config):
        if field.metadata:
            _setting_of(field).validate(getattr(config, field.name))


def build_config(config_class: type[T], values: Mapping[str, Any], **overrides: Any) -> T:
    """Make a config, and those nested in it, from the `values` that have the names of its fields."""
    assert dataclasses.is_dataclass(config_class)
    arguments = {}
    for field in dataclasses.fields(config_class):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            arguments[field.name] = build_config(field.type, values)
        elif field.name in values:
            arguments[field.name] = values[field.name]
    return config_class(**(arguments | overrides))


def with_keywords(*settings: Setting) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give a function that takes `**settings` one keyword for each setting, in its signature and its docstring.

    The function receives all of them, converted and checked, with defaults for those that the caller left out.
    Its own keywords of type bool are checked too.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        keywords = [keyword_parameter(setting.name, setting.type, setting.default) for setting in settings]
        wrapper = wrap_with_settings(function, settings, keywords, Setting.accept_keyword)
        descriptions = [f"{setting.name}: {setting.help}" for setting in settings]
        wrapper.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *descriptions])
        return wrapper

    return decorate


def wrap_with_settings(
    function: Callable[..., T],
    settings: Sequence[Setting],
    keywords: Iterable[inspect.Parameter],
    accept: Callable[[Setting, Any], Any] = Setting.accept,
) -> Callable[..., T]:
    """Wrap `function` so that its signature shows `keywords`, one for each setting, in place of `**settings`."""
    own = inspect.signature(function)
    positional = [each for each in own.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    keyword_only = [each for each in own.parameters.values() if each.kind is each.KEYWORD_ONLY]
    signature = own.replace(parameters=[*positional, *keywords, *keyword_only])

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> T:
        known = [name for name in signature.parameters if name != "self"]
        check_keywords(function.__qualname__.removesuffix(".__init__"), kwargs, known)
        for setting in settings:
            kwargs[setting.name] = accept(setting, kwargs.get(setting.name, setting.default))
        for switch in keyword_only:
            if switch.annotation is bool and switch.name in kwargs:
                check_declared_type(switch.name, plain_scalar(kwargs[switch.name]), bool)
        return function(*args, **kwargs)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


def keyword_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    """A keyword-only parameter of a signature."""
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _setting_of(field: dataclasses.Field[Any]) -> Setting:
    declared = dict(field.metadata)
    if declared["flag"] is None:
        declared["flag"] = "--" + field.name.replace("_", "-")
    default = REQUIRED if field.default is dataclasses.MISSING else field.default
    return Setting(name=field.name, type=field.type, default=default, **declared)


class UnknownKeywordError(NybbleError, TypeError):
    """A keyword that a function does not take. It is a TypeError too, as Python's own is."""


def check_keywords(function_name: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise UnknownKeywordError for the first unknown keyword, suggesting a known one that is spelled alike."""
    for name in given:
        if name not in known:
            similar = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
            remedy = f"Did you mean {similar[0]!r}?" if similar else f"It takes: {', '.join(known)}."
            raise UnknownKeywordError(f"{function_name}() got an unexpected keyword argument {name!r}.", remedy)
