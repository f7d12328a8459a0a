"""Typed access to the fields of config.json, and of other settings."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar

from nybble_model.errors import NybbleError

T = TypeVar("T")
D = TypeVar("D")

_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh", "relu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 100, 2


@dataclass(frozen=True, slots=True)
class Config:
    fields: Mapping[str, Any]
    source: str = "config.json"  # how an error names these settings

    def get(self, name: str, kind: type[T], default: D) -> T | D:
        """A null field counts as missing."""
        value = self.fields.get(name)
        if value is None:
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            self.reject(name, f"it must be of type {kind.__name__}")
        return value

    def size(self, name: str, default: int | None = None, *, at_most: int = 2**31 - 1) -> int:
        value = self._positive(name, int, default)
        if value > at_most:
            self.reject(name, f"it must be at most {at_most}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        return self._positive(name, float, default)

    def flag(self, name: str, default: bool) -> bool:
        return self.get(name, bool, default)

    def child(self, name: str) -> "Config":
        return Config(self.get(name, dict, {}), f"{self.source}, under {name[:200]},".replace(",,", ","))

    def strings(self, name: str) -> list[str]:
        values: list[Any] = self.get(name, list, [])
        if not all(isinstance(value, str) for value in values):
            self.reject(name, "it must be a list of names")
        return values

    def pair(self, name: str) -> tuple[int, int]:
        values: list[Any] = self.get(name, list, [])
        if len(values) != 2 or not all(type(value) is int and 0 < value < 2**31 for value in values):
            self.reject(name, "it must be two positive numbers")
        return values[0], values[1]

    def group_size(self, name: str, num_inputs: int) -> int:
        """-1 stands for a whole row."""
        return num_inputs if self.fields.get(name) == -1 else self.size(name)

    def choice(self, name: str, choices: Sequence[Any], default: Any = ...) -> Any:
        """Without a default, the field is required."""
        value = self.fields.get(name)
        if value is None:
            return self.reject(name, "it is required") if default is ... else default
        if value not in choices:
            self.unsupported(name, [choice for choice in choices if choice])
        return choices[choices.index(value)]

    def num_layers(self, name: str) -> int:
        return self.size(name, at_most=10_000)  # far above any model; a damaged count would exhaust memory

    def window(self) -> int | None:
        """`sliding_window` is the one field whose null (off) differs from its absence."""
        return None if self.fields.get("sliding_window", 4096) is None else self.size("sliding_window", 4096)

    def activation(self, name: str, default: str) -> Literal["silu", "gelu", "gelu_tanh", "relu"]:
        value = self.get(name, str, default)
        if value not in _ACTIVATIONS:
            self.unsupported(name)
        return _ACTIVATIONS[value]

    def require(self, name: str, value: object) -> None:
        """For a field that changes the arithmetic, and of which we implement one value."""
        if self.fields.get(name) not in (None, value):
            self.unsupported(name)

    def unsupported(self, name: str, choices: Sequence[object] = ()) -> NoReturn:
        remedy = f"with one of: {', '.join(map(str, choices))}" if choices else "without that setting"
        cause = f"{self.source} sets {name} to {self._quote(name)}, which nybble does not implement."
        raise NybbleError(cause, f"Use a model {remedy}.")

    def reject(self, name: str, rule: str) -> NoReturn:
        found = f"sets {name} to {self._quote(name)}, but {rule}" if name in self.fields else f"lacks {name}"
        raise NybbleError(f"{self.source} {found}.", "Correct it, or restore the model's original files.")

    def _quote(self, name: str) -> str:
        return _BRIEF.repr(self.fields[name])

    def _positive(self, name: str, kind: type[T], default: T | None) -> T:
        value: Any = self.get(name, kind, default)
        if value is None or not 0 < value < math.inf:
            self.reject(name, "it must be a positive number")
        return kind(value)  # type: ignore[call-arg]


def stated_dtype(config: Mapping[str, Any]) -> object:
    """Of the weights, under transformers' name for it or its former one."""
    return config.get("dtype") or config.get("torch_dtype")
