"""Typed access to the keys of config.json, and of other settings."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from nybble_model.errors import NybbleError

T = TypeVar("T")
D = TypeVar("D")

_MOST_LAYERS = 10_000  # far above any model; a damaged count would exhaust memory
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 100
_BRIEF.maxlevel = 2


@dataclass(frozen=True, slots=True)
class Config:
    """A JSON object of settings. Each getter checks its value, and raises a NybbleError that names the key."""

    fields: Mapping[str, Any]
    source: str = "config.json"  # how an error names these settings

    def get(self, name: str, kind: type[T], default: D) -> T | D:
        """A value of that type. A null counts as missing."""
        value = self.fields.get(name)
        if value is None:
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            self.reject(name, f"it must be of type {kind.__name__}")
        return value

    def size(self, name: str, default: int | None = None, *, at_most: int = 2**31 - 1) -> int:
        """A positive whole number. Without a default, it is required."""
        value = self.get(name, int, default)
        if value is None or value <= 0:
            self.reject(name, "it must be a positive number")
        if value > at_most:
            self.reject(name, f"it must be at most {at_most}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """A positive, finite number. Without a default, it is required."""
        value = self.get(name, float, default)
        if value is None or not 0 < value < math.inf:
            self.reject(name, "it must be a positive number")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        """A positive, finite number, or None if it is missing or null."""
        return None if self.fields.get(name) is None else self.number(name)

    def flag(self, name: str, default: bool = False) -> bool:
        """True or false."""
        return self.get(name, bool, default)

    def child(self, name: str) -> "Config":
        """A nested object, which is empty if it is missing."""
        return Config(self.get(name, dict, {}), f"{self.source.removesuffix(',')}, under {name[:200]},")

    def strings(self, name: str) -> list[str]:
        """A list of names, which is empty if it is missing."""
        values: list[Any] = self.get(name, list, [])
        if not all(isinstance(value, str) for value in values):
            self.reject(name, "it must be a list of names")
        return values

    def pair(self, name: str) -> tuple[int, int]:
        """Two positive whole numbers."""
        values: list[Any] = self.get(name, list, [])
        if len(values) != 2 or not all(type(value) is int and 0 < value < 2**31 for value in values):
            self.reject(name, "it must be two positive numbers")
        return values[0], values[1]

    def group_size(self, name: str, num_inputs: int) -> int:
        """The weights that share a scale. -1 stands for a whole row."""
        return num_inputs if self.fields.get(name) == -1 else self.size(name)

    def choice(self, name: str, choices: Sequence[Any], default: Any = ...) -> Any:
        """One of `choices`. Without a default, it is required."""
        value = self.fields.get(name)
        if value is None:
            if default is ...:
                self.reject(name, "it is required")
            return default
        if value not in choices:
            self.unsupported(name, [choice for choice in choices if choice])
        return choices[choices.index(value)]

    def num_layers(self, name: str) -> int:
        """A count of layers."""
        return self.size(name, at_most=_MOST_LAYERS)

    def require(self, name: str, value: object) -> None:
        """Check a key that changes the arithmetic, and of which we implement one value."""
        if self.fields.get(name) not in (None, value):
            self.unsupported(name)

    def unsupported(self, name: str, choices: Sequence[object] = ()) -> NoReturn:
        """Refuse a valid value that we do not implement."""
        remedy = f"with one of: {', '.join(map(str, choices))}" if choices else "without that setting"
        cause = f"{self.source} sets {name} to {self._quote(name)}, which nybble does not implement."
        raise NybbleError(cause, f"Use a model {remedy}.")

    def reject(self, name: str, rule: str) -> NoReturn:
        """Refuse a value that breaks `rule`, or is missing."""
        if name not in self.fields:
            self.refuse(f"lacks {name}")
        self.refuse(f"sets {name} to {self._quote(name)}, but {rule}")

    def refuse(self, fault: str) -> NoReturn:
        """Refuse the settings as damaged."""
        raise NybbleError(f"{self.source} {fault}.", "Correct it, or restore the model's original files.")

    def _quote(self, name: str) -> str:
        return _BRIEF.repr(self.fields[name])


def stated_dtype(config: Mapping[str, Any]) -> object:
    """The type of the weights, under transformers' name for the key or its former one."""
    return config.get("dtype") or config.get("torch_dtype")


def dense_dtype_name(config: Mapping[str, Any]) -> str:
    """The type that a quantized model's weights are expanded to: the stated one, or else bfloat16."""
    stated = stated_dtype(config)
    return str(stated) if stated in ("float32", "float16") else "bfloat16"
