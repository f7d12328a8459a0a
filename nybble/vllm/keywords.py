"""Lets `nybble.LLM` take the keywords of vLLM's `LLM` as `nybble serve` takes its flags."""

import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nybble.vllm.table import ENGINE_RULES, family_rule
from nybble.vllm.translation import Translation
from nybble_model.declared_types import check_declared_type, plain_scalar
from nybble_model.errors import NybbleError
from nybble_model.settings import Setting, build_config, with_keywords
from nybble_server.config import GenerationConfig
from nybble_server.text.generation_defaults import read_chosen_defaults

log = logging.getLogger(__name__)

Initializer = Callable[..., None]

# A command in backquotes stays as it is, and so does a path such as models--owner--name.
_FLAG = re.compile(r"`[^`]*`|(?<!\S)--(?P<off>no-)?(?P<name>[a-z][a-z0-9-]*)")


def with_vllm_keywords(*settings: Setting) -> Callable[[Initializer], Initializer]:
    """`with_keywords` for `__init__(self, model, **settings)`, which then takes vLLM's further keywords too."""

    def decorate(initializer: Initializer) -> Initializer:
        checked = with_keywords(*settings)(initializer)

        @functools.wraps(checked)
        def wrapper(self: object, model: str | Path, **keywords: Any) -> None:
            checked(self, model, **_translate(model, keywords, settings))

        return wrapper

    return decorate


def _translate(model: str | Path, keywords: dict[str, Any], settings: tuple[Setting, ...]) -> dict[str, Any]:
    """The keywords with vLLM's turned into ours. Unknown ones stay, for the caller to refuse."""
    by_name = {setting.name: setting for setting in settings}
    translation = Translation(Setting.accept_keyword)
    unknown = {}
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        rule = ENGINE_RULES.get(flag) or family_rule(flag)
        if name in by_name:
            translation.set(by_name[name], value)
        elif rule is None:
            unknown[name] = value
        elif value is not None:
            with translation.noting_problems():
                if rule.is_switch:
                    check_declared_type(name, plain_scalar(value), bool)
                translation.apply(rule, flag, plain_scalar(value), settings)

    accepted = {name: by_name[name].accept(value) for name, value in translation.settings.items()}
    with translation.noting_problems():
        read_chosen_defaults(build_config(GenerationConfig, accepted))
    translation.confirm_quantization(model, accepted)
    try:
        translation.raise_problems()
    except NybbleError as error:
        raise NybbleError(_as_keywords(error.cause), _as_keywords(error.remedy)) from None
    for note in translation.notes:
        log.info("%s", _as_keywords(note))
    return accepted | unknown


def _as_keywords(text: str) -> str:
    """A message with each flag spelled as a keyword."""

    def spell(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match[0]
        return match["name"].replace("-", "_") + ("=False" if match["off"] else "")

    return _FLAG.sub(spell, text)
