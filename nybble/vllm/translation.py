"""Turns options under nybble's names and vLLM's into nybble's settings, and reports all that fail in one error."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nybble.vllm.quantization import confirm_quantization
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
        self._quantization: object = None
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
            self._note(outcome)
            if outcome.quantization is not None:
                self._quantization = outcome.quantization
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

    def confirm_quantization(self, model: str | Path, settings: Mapping[str, Any]) -> None:
        """Compare `--quantization`, if it was given, with the model that these settings load."""
        if self._quantization is None:
            return
        with self.noting_problems():
            self._note(confirm_quantization(self._quantization, model, build_config(ModelConfig, settings)))

    def raise_problems(self) -> None:
        """Raise one NybbleError that lists every problem, if there is any."""
        messages = dict.fromkeys(map(str, self.problems))  # two checks may find the same fault
        if len(messages) == 1:
            raise self.problems[0]
        if messages:
            lines = "".join(f"\n- {message}" for message in messages)
            raise NybbleError(f"{len(messages)} options cannot be used:", lines)

    def _note(self, outcome: Outcome) -> None:
        if outcome.note is not None:
            self.notes.append(outcome.note)
