"""Turns options under nybble's names and vLLM's into nybble's settings, and reports all that fail in one error."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nybble.vllm import quantization
from nybble.vllm.rules import Outcome, Rule
from nybble_model.errors import NybbleError
from nybble_model.settings import Setting, build_config
from nybble_server.config import ModelConfig


class Translation:
    """Collects the settings, the lines for the log and the problems of one command line or call."""

    def __init__(self, accept: Callable[[Setting, Any], Any]) -> None:
        self._accept = accept  # raises NybbleError for a value that a setting cannot have
        self.settings: dict[str, Any] = {}  # checked, but as they were given
        self.has_lost_settings = False  # whether a wrong value is missing from them
        self.notes: list[str] = []
        self.problems: list[NybbleError] = []

    @contextlib.contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Keep a NybbleError of the block for `raise_problems`, and go on after it."""
        try:
            yield
        except NybbleError as problem:
            self.problems.append(problem)

    def apply(self, rule: Rule, flag: str, value: Any, settings: Iterable[Setting]) -> None:
        """Take one of vLLM's options. `settings` are those that it may stand for."""
        with self.noting_problems():
            outcome = rule.apply(flag, value)
            self.note(outcome)
            for setting in settings:
                if setting.name in outcome.settings:
                    self.set(setting, outcome.settings[setting.name])

    def set(self, setting: Setting, value: Any) -> None:
        """Take one of nybble's own settings. It replaces an earlier value, except that `hf_overrides` add up."""
        try:
            accepted = self._accept(setting, value)
        except NybbleError as problem:
            self.problems.append(problem)
            self.has_lost_settings = True
            return
        if setting.name == "hf_overrides":
            earlier = self.settings.get(setting.name)
            value = earlier | (accepted or {}) if earlier else accepted
        self.settings[setting.name] = value

    def note(self, outcome: Outcome) -> None:
        """Keep an outcome's line for the log."""
        if outcome.note is not None:
            self.notes.append(outcome.note)

    def confirm_quantization(self, asked: object, model: str | Path, settings: Mapping[str, Any]) -> None:
        """Take `--quantization`, for the model that these settings load."""
        with self.noting_problems():
            self.note(quantization.confirm_quantization(asked, model, build_config(ModelConfig, settings)))

    def raise_problems(self) -> None:
        """Raise one NybbleError that lists every problem, if there is any."""
        messages = dict.fromkeys(map(str, self.problems))  # two checks may find the same fault
        if len(messages) == 1:
            raise self.problems[0]
        if messages:
            lines = "".join(f"\n- {message}" for message in messages)
            raise NybbleError(f"{len(messages)} options cannot be used:", lines)
