"""Turns the methods, widths and checkpoints that a user names into the rows of a comparison. It imports no torch."""

import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from nybble.display.tables import printable
from nybble_model.declared_types import plain_scalar
from nybble_model.errors import NybbleError, check_choice, check_path
from nybble_model.settings import check_keywords, settings_of
from nybble_quantize.allocation.settings import WHOLE_BITS
from nybble_quantize.job.recipe import METHODS, Allocation, Recipe

USUAL_METHODS = ("gptq", "hqq", "auto")
USUAL_BITS = 4

_SAME_FOR_ALL = ("bits", "fit", "calibration", "text_column", "seq_len", "device", "tokenizer")
_NO_TEXT: dict[str, Any] = dict.fromkeys(("calibration", "text_column", "samples", "seq_len"))


@dataclass(frozen=True, slots=True)
class Pair:
    """A row that is to be quantized: a method at a width."""

    name: str
    method_name: str
    recipe: Recipe


class RowFaults:
    """Collects why rows cannot work, so that one error reports them all."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}  # of the rows, by their fault

    def add(self, name: str, error: NybbleError) -> None:
        self._names.setdefault(str(error), []).append(printable(name))

    def raise_if_any(self) -> None:
        if self._names:
            lines = "".join(f"\n  {', '.join(names)}: {fault}" for fault, names in self._names.items())
            raise NybbleError("Some rows cannot work, so nothing was quantized.", f"Change or leave out these:{lines}")


def parse_methods(methods: Any) -> dict[str, dict[str, Any]]:
    """Each method's own settings, by its name in the table."""
    if isinstance(methods, Mapping) and methods:
        return {_checked_name("methods", name): _own_settings(name, own) for name, own in methods.items()}
    names = _as_list("methods", methods, example='["gptq", "hqq"]')
    for name in names:
        if not isinstance(name, str):
            raise NybbleError(f"methods cannot hold {reprlib.repr(name)}.", f"Use some of: {', '.join(METHODS)}.")
        check_choice("Each of the methods", name.lower(), METHODS)
    return {name.lower(): {"method": name.lower()} for name in names}


def parse_bits(bits: Any) -> list[float]:
    """The widths, each once, and rounded as in a row's name: numpy.arange gives such as 4.000000000000001."""
    (setting,) = settings_of(Recipe, "bits")
    bits = plain_scalar(bits)
    widths = []
    for width in [bits] if isinstance(bits, int | float) else _as_list("bits", bits, example="[3, 4]"):
        try:
            number = float(width) if isinstance(width, str) else width
            if isinstance(number, float):
                number = float(f"{number:g}")
            widths.append(float(setting.accept_keyword(number)))
        except (TypeError, ValueError):
            raise NybbleError(f"bits cannot hold {reprlib.repr(width)}.", "Give numbers, such as 3,3.5,4.") from None
    return list(dict.fromkeys(widths))


def parse_checkpoints(checkpoints: Any) -> dict[str, str]:
    """Each existing checkpoint's folder or Hub id, by its name in the table."""
    if checkpoints is None:
        return {}
    if isinstance(checkpoints, Mapping):
        return {_checked_name("checkpoints", name): _checked_place(place) for name, place in checkpoints.items()}
    if isinstance(checkpoints, str | bytes) or not isinstance(checkpoints, Iterable):
        checkpoints = [checkpoints]
    short_names = {place: _short_name(place) for place in map(_checked_place, checkpoints)}
    counts = Counter(short_names.values())
    return {name if counts[name] == 1 else place: place for place, name in short_names.items()}


def common_allocation(widths: list[float]) -> Allocation:
    """The plainest allocation that suits every method at all those widths."""
    return "uniform" if all(width in WHOLE_BITS for width in widths) else "weights"


def plan_pairs(methods: Mapping[str, Mapping[str, Any]], widths: list[float], shared: Mapping[str, Any]) -> list[Pair]:
    """Every method at every width, with the `shared` fields of a recipe."""
    faults = RowFaults()
    pairs = []
    for method_name, own in methods.items():
        for width in widths:
            name = f"{method_name}-{width:g}bit"
            try:
                # A row is scored on the comparison's text, so its checkpoint needs no evidence of its own.
                recipe = _recipe({**shared, "bits": width, "measures_loss": False}, own)
            except NybbleError as error:
                faults.add(name, error)
            else:
                pairs.append(Pair(name, method_name, recipe))
    faults.raise_if_any()
    return pairs


def _recipe(shared: Mapping[str, Any], own: Mapping[str, Any]) -> Recipe:
    """A recipe with its method's `own` settings, and with those of the `shared` ones that the method has a use for."""
    values = {**shared, **own}
    no_text = _NO_TEXT | {"samples": 0} if values["samples"] == 0 else _NO_TEXT
    recipe = Recipe(**values | no_text | {name: own.get(name) for name in ("hadamard_size", "search_paths")})
    if recipe.num_search_paths:
        recipe = replace(recipe, search_paths=values["search_paths"])
    if recipe.steps.rotate:
        recipe = replace(recipe, hadamard_size=values["hadamard_size"])
    if recipe.reads_text:
        return replace(recipe, **{name: values[name] for name in _NO_TEXT})
    return replace(recipe, samples=own.get("samples", recipe.samples))  # which refuses samples of its own


def _own_settings(name: str, own: Any) -> dict[str, Any]:
    if not isinstance(own, Mapping):
        cause = f"methods[{name!r}] cannot be {reprlib.repr(own)}."
        raise NybbleError(cause, 'Give keywords of quantize, such as {"method": "gptq", "group_size": 32}.')
    for keyword in _SAME_FOR_ALL:
        if keyword in own:
            cause = f"methods[{name!r}] cannot set {keyword}, as all the methods are compared on equal terms."
            raise NybbleError(cause, "Use compare's own keywords, or quantize it yourself and add it to checkpoints.")
    allowed = [field.name for field in fields(Recipe) if field.name not in _SAME_FOR_ALL]
    check_keywords(f"methods[{name!r}] = dict", map(str, own), allowed)
    if "method" not in own and name not in METHODS:
        raise NybbleError(f"methods[{name!r}] names no method.", 'Add one, such as "method": "gptq".')
    values = {"method": name, **own}
    for setting in settings_of(Recipe):
        if setting.name in values:
            values[setting.name] = setting.accept_keyword(values[setting.name])
    return values


def _as_list(argument: str, value: Any, *, example: str) -> list[Any]:
    """The items of an iterable, or of a text that separates them with commas or spaces."""
    items = []
    if isinstance(value, str):
        items = value.replace(",", " ").split()
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        items = [plain_scalar(item) for item in value]
    if not items:
        raise NybbleError(f"{argument} cannot be {reprlib.repr(value)}.", f"Give one or more, such as {example}.")
    return items


def _checked_name(argument: str, name: Any) -> str:
    if not isinstance(name, str) or not name.strip():
        raise NybbleError(f"A key of {argument} cannot be {reprlib.repr(name)}.", "Give the row's name as a str.")
    return name


def _checked_place(place: Any) -> str:
    if not isinstance(place, str | os.PathLike):
        remedy = "Give folders or Hub ids. Save a loaded model first, or score it with nybble.evaluate."
        raise NybbleError(f"checkpoints cannot hold a value of type {type(place).__name__}.", remedy)
    return check_path("An item of checkpoints", place)


def _short_name(place: str) -> str:
    """A folder's or a file's last name, or a whole Hub id."""
    folder = Path(place).expanduser()
    if folder.is_file():
        return folder.name
    return folder.resolve().name if folder.is_dir() else place
