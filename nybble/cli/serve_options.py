"""Reads the options of `nybble serve` from its command line and its config file, under nybble's names or vLLM's.

Typer stops at the first flag that it does not know, and has no flag with several values. So the options are read
here first, and Typer gets them in its own spelling. It adds the environment and the defaults, and writes --help.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from nybble.cli.command_line import Arity, Spelling, Vocabulary, split_arguments, switch_position, with_dotted_value
from nybble.cli.config_file import read_config_file
from nybble.cli.flags import is_repeatable
from nybble.vllm.rules import negated
from nybble.vllm.table import ENGINE_RULES, SERVER_RULES, SHORT_FLAGS, family_rule
from nybble.vllm.translation import Translation
from nybble_model.errors import NybbleError, check_path
from nybble_model.settings import Setting, check_not_blank, settings_of
from nybble_model.spellings import parse_path, parse_words
from nybble_server.config import EngineConfig, HttpConfig, ModelConfig


def _serve_settings() -> Iterator[Setting]:
    for setting in (*settings_of(HttpConfig), *settings_of(ModelConfig), *settings_of(EngineConfig)):
        if setting.name == "served_model_name":  # one flag gives the name and its aliases
            convert = partial(parse_words, setting.flag)
            yield replace(setting, type=tuple[str, ...], default=(), convert=convert, metavar="NAME...")
        else:
            yield setting


def _arity(setting: Setting) -> Arity:
    if setting.type is bool:
        return "switch"
    return "several" if is_repeatable(setting) else "one"


SETTINGS = list(_serve_settings())

_BY_FLAG = {setting.flag: setting for setting in SETTINGS}
_RULES = ENGINE_RULES | SERVER_RULES
_ARITIES: dict[str, Arity] = {
    **{flag: "switch" if rule.is_switch else "one" for flag, rule in _RULES.items()},
    **{flag: _arity(setting) for flag, setting in _BY_FLAG.items()},
    **dict.fromkeys(["--model", "--config"], "one"),
    "--help": "switch",
}
_OWN_SHORT_FLAGS = {alias: setting.flag for setting in SETTINGS for alias in setting.aliases}
_VOCABULARY = Vocabulary(_ARITIES, {"-h": "--help", **SHORT_FLAGS, **_OWN_SHORT_FLAGS})

_PLAIN_FLAG = re.compile(r"--[a-z]+(-[a-z0-9]+)*")  # unlike a random key
_LIKE_A_KEY = re.compile(r"[^/]{16,}")  # longer than Hub ids that have no owner, such as gpt2

# vLLM has only a variable for the first of these.
_VLLM_VARIABLES = {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "--keep-alive-timeout", "VLLM_LOGGING_LEVEL": "--log-level"}


class ServeOptions:
    """The options that were given. Of several values for one flag the last counts, and the file's come first."""

    def __init__(self, arguments: list[str]) -> None:
        self.translation = Translation(_accept_text)
        self._given: dict[str, Any] = {}
        positional, flags = split_arguments(arguments, _VOCABULARY)
        self.wants_help = any(spelling.flag == "--help" for spelling, _ in flags)

        self._read_vllm_variables()
        with self.translation.noting_problems():
            self._read_file(flags)
        named_models = [value for spelling, value in flags if spelling.flag == "--model"]
        self.model = self._find_model([*positional, *named_models], flags)
        for spelling, value in _with_keys_joined(self._without_dashed_keys(flags)):
            self._add(spelling, value)

        for flag in ("--model", "--config", "--help"):
            self._given.pop(flag, None)
        for flag, value in self._given.items():
            self._translate(flag, value)

    def for_typer(self) -> list[str]:
        """The settings that can be used, as arguments in Typer's own spelling."""
        arguments = []
        for setting in SETTINGS:
            value = self.translation.settings.get(setting.name)
            if value is None:
                continue
            if setting.type is bool:
                arguments.append(setting.flag if value else negated(setting.flag))
            elif is_repeatable(setting):
                arguments += [f"{setting.flag}={word}" for word in parse_words(setting.flag, value)]
            else:
                arguments.append(f"{setting.flag}={value if isinstance(value, str) else json.dumps(value)}")
        return arguments

    def _read_vllm_variables(self) -> None:
        for variable, flag in _VLLM_VARIABLES.items():
            if os.environ.get(variable) and _BY_FLAG[flag].variable not in os.environ:
                self._given[flag] = os.environ[variable]
                self.translation.notes.append(f"{variable} is read as the default of {flag}.")

    def _read_file(self, flags: list[tuple[Spelling, Any]]) -> None:
        paths = [value for spelling, value in flags if spelling.flag == "--config"]
        if not paths and "NYBBLE_CONFIG" in os.environ:
            paths = [check_path("NYBBLE_CONFIG", os.environ["NYBBLE_CONFIG"])]
        if len(paths) > 1:
            raise NybbleError("--config is given more than once.", "Join the files into one.")
        for path in paths:
            for written, value in read_config_file(parse_path("--config", path)):
                spelling = _VOCABULARY.look_up(written)
                if spelling.flag in ("--config", "--help"):
                    raise NybbleError(f"{path} cannot hold {spelling.flag}.", "Remove that line.")
                if spelling.flag in ("--api-key", "--api-key-file") and not value:
                    self._add(spelling, "")  # which is refused: a key that went missing must not open the server
                elif value is not None:
                    self._add(spelling, value)

    def _find_model(self, models: list[str], flags: list[tuple[Spelling, Any]]) -> str | None:
        """MODEL, or else the file's. Failing both, it is the last word after a flag that takes several."""
        lists = [value for spelling, value in flags if spelling.arity == "several" and isinstance(value, list)]
        has_keys = any(spelling.flag == "--api-key" for spelling, _ in flags)
        with self.translation.noting_problems():
            if len(set(models)) > 1:
                raise _stray_words(models, has_keys=has_keys)
            if models or "--model" in self._given:
                return check_path("MODEL", models[0] if models else self._given["--model"])
            if len(lists) == 1:
                last_word = lists[0].pop()
                if has_keys and _LIKE_A_KEY.fullmatch(last_word) and not Path(last_word).exists():
                    # As a model's name, it would reach the log and the Hub.
                    raise NybbleError("The last word after --api-key may be a key or MODEL.", "Put MODEL first.")
                return check_path("MODEL", last_word)
        return None

    def _without_dashed_keys(self, flags: list[tuple[Spelling, Any]]) -> list[tuple[Spelling, Any]]:
        """An odd flag straight after --api-key may be a key that begins with a dash, so no error names it."""
        kept = flags[:1]
        for (earlier, _), (spelling, value) in pairwise(flags):
            is_odd = spelling.arity is None and not _PLAIN_FLAG.fullmatch(spelling.flag)
            if earlier.flag == "--api-key" and is_odd:
                remedy = "Correct it. Write a key that begins with a dash as --api-key=KEY."
                self.translation.problems.append(NybbleError("The option after --api-key is not known.", remedy))
            else:
                kept.append((spelling, value))
        return kept

    def _add(self, spelling: Spelling, value: Any) -> None:
        earlier = self._given.pop(spelling.flag, None)
        with self.translation.noting_problems():
            if spelling.arity == "switch":
                value = switch_position(spelling, value)
            elif spelling.keys:
                value = with_dotted_value(spelling, earlier, value)
            self._given[spelling.flag] = value

    def _translate(self, flag: str, value: Any) -> None:
        rule = _RULES.get(flag) or family_rule(flag)
        with self.translation.noting_problems():
            if flag in _BY_FLAG:
                self.translation.set(_BY_FLAG[flag], value)
            elif rule is not None:
                if flag in _RULES:
                    check_not_blank(flag, value)
                self.translation.apply(rule, flag, value, SETTINGS)
            else:
                raise _VOCABULARY.unknown(flag)


def _stray_words(words: list[str], *, has_keys: bool) -> NybbleError:
    """The error for more words than MODEL outside the flags. Beside --api-key, any of them may be a key."""
    remedy = "Put quotes around a value with spaces, and give a switch no value."
    if has_keys:
        cause = f"A server has one model, but {len(words)} words belong to no flag."
        return NybbleError(cause, f"{remedy} Several keys follow --api-key without an equals sign.")
    cause = f"A server has one model, but these words belong to no flag: {', '.join(map(repr, words))}."
    return NybbleError(cause, remedy)


def _with_keys_joined(flags: list[tuple[Spelling, Any]]) -> list[tuple[Spelling, Any]]:
    """`--api-key a --api-key b` means both keys, and not only the last."""
    keys = [
        key for spelling, value in flags if spelling.flag == "--api-key" for key in parse_words(spelling.flag, value)
    ]
    return [(spelling, keys if spelling.flag == "--api-key" else value) for spelling, value in flags]


def _accept_text(setting: Setting, value: Any) -> Any:
    """`Setting.accept` for a value that may still be the text of a number."""
    check_not_blank(setting.flag, value)
    kinds = (setting.type, *get_args(setting.type))
    if isinstance(value, str) and setting.convert is None and (int in kinds or float in kinds):
        try:
            value = float(value) if float in kinds else int(value)
        except ValueError:
            remedy = "Give a number." if float in kinds else "Give a whole number."
            raise NybbleError(f"{setting.flag} cannot be {value!r}.", remedy) from None
    return setting.accept(value)
