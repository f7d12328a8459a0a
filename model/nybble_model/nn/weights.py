"""The weights that a decoder is built from."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from nybble_kernels.backend import Backend, Loaded
from nybble_kernels.weights import ALL
from nybble_model.architecture.layout import Layout
from nybble_model.formats.lazy import LazyWeight


class LazyVector(Protocol):
    """A norm's weight or a bias, whose values may still be on disk."""

    def read(self) -> Tensor: ...


class ModelWeights(Protocol):
    """Every tensor that a layout names, such as a Checkpoint's."""

    @property
    def layout(self) -> Layout: ...

    @property
    def matrices(self) -> Mapping[str, LazyWeight]:
        """By module."""

    @property
    def vectors(self) -> Mapping[str, LazyVector]:
        """By tensor name."""


@dataclass(frozen=True, slots=True)
class Overlay:
    """A model's weights with some matrices replaced. The model itself is not changed."""

    base: ModelWeights
    replaced: Mapping[str, LazyWeight]

    @property
    def layout(self) -> Layout:
        return self.base.layout

    @property
    def matrices(self) -> Mapping[str, LazyWeight]:
        return ChainMap(self.replaced, self.base.matrices)  # type: ignore[arg-type]  # it is only read

    @property
    def vectors(self) -> Mapping[str, LazyVector]:
        return self.base.vectors


def load_matrix(ops: Backend[Any], weights: ModelWeights, module: str, rows: slice = ALL) -> Loaded:
    """Some rows of a matrix that has no bias, in the back end's layout."""
    layers: list[Loaded] = ops.load_named(module, lambda: [(weights.matrices[module].read(rows), None)])
    return layers[0]
