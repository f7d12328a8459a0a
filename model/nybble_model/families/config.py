"""Typed access to the fields of config.json."""

import math
from collections.abc import Mapping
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


@dataclass(frozen=True, slots=True)
class Config:
    fields: Mapping[str, Any]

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

    def unsupported(self, name: str) -> NoReturn:
        raise NybbleError(
            f"config.json sets {name} to {self.fields[name]!r}, which nybble does not implement.",
            "Use a model without that setting.",
        )

    def reject(self, name: str, rule: str) -> NoReturn:
        found = f"sets {name} to {self.fields[name]!r}, but {rule}" if name in self.fields else f"lacks {name}"
        raise NybbleError(f"config.json {found}.", "Correct it, or restore the model's original config.json.")

    def _positive(self, name: str, kind: type[T], default: T | None) -> T:
        value: Any = self.get(name, kind, default)
        if value is None or not 0 < value < math.inf:
            self.reject(name, "it must be a positive number")
        return kind(value)  # type: ignore[call-arg]
