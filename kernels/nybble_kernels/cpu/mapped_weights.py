"""Layers that lie in a mapped weight file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from nybble_kernels.backend import Experts, ReadExperts, ReadLayers
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.panels import PanelLayer, describe
from nybble_kernels.cpu.weight_file import DamagedFileError, Span, StoredLayer, WeightFile, checksums_of

# Is told which expert is damaged, and given the function that restores it from the model's own files. It must call
# that, and may turn its errors into others. They come out of the step that chose the expert.
OnDamage = Callable[[str, Callable[[], None]], None]


class MappedWeights:
    """A `PanelStore` that reads nothing but a file that has passed its `check`. csrc/paging.h checks the rest."""

    def __init__(self, ops: CpuBackend, file: WeightFile, on_damage: OnDamage, *, reads_ahead: bool) -> None:
        """`reads_ahead` is for a model whose experts do not all stay in memory."""
        self.file = file
        self.nbytes = sum(layer.nbytes for layers in file.index.layers.values() for layer in layers)
        self._ops = ops
        self._on_damage = on_damage
        self._reads_ahead = reads_ahead
        self._pages: list[Any] = []
        self._leader: Any = None  # the first projection of the mixture that is being loaded

    @property
    def num_bytes_read(self) -> int:
        """The size of the experts that were read ahead so far."""
        return sum(pages.num_bytes_read for pages in self._pages)

    def layers(self, name: str, read: ReadLayers) -> list[PanelLayer]:
        """The layers of that name."""
        self._leader = None  # a router stands between any two mixtures
        return [self._place(stored) for stored in self.file.index.layers[name]]

    def experts(self, name: str, read: ReadExperts, num_experts: int, *, is_routed: bool) -> Experts[PanelLayer]:
        """The stack of that name. `read` is kept, to repair an expert."""
        (stored,) = self.file.index.layers[name]
        assert stored.expert_rows is not None and len(stored.panels.checksums) == num_experts
        stacked = self._place(stored)
        if is_routed:
            stacked = replace(stacked, pages=self._new_pages(name, stored.panels, read))
        return Experts(stacked=stacked, num_experts=num_experts, shape=(stored.expert_rows, stacked.shape[1]))

    def recheck_if_written(self) -> None:
        """If anything has written to the file, trust none of it until it is checked again. Raises DamagedFileError."""
        if self.file.recheck_if_written(self._ops):
            for pages in self._pages:
                pages.distrust()

    def _place(self, stored: StoredLayer) -> PanelLayer:
        panels = describe(self._ops.native, stored.weight.build(), stored.num_rows)
        assert panels.nbytes == stored.panels.nbytes
        storage = self.file.data[stored.panels.offset : stored.panels.offset + stored.nbytes]
        panels.place(storage.data_ptr(), 0 if stored.bias is None else storage.data_ptr() + panels.nbytes)
        return PanelLayer(
            panels=panels,
            storage=storage,
            shape=(stored.num_rows, stored.weight.num_inputs),
            rounds_inputs=self._ops.int8_activations and panels.takes_int8,
        )

    def _new_pages(self, name: str, span: Span, read: ReadExperts) -> Any:
        native, file, on_damage = self._ops.native, self.file, self._on_damage

        def repair(expert: int) -> None:
            """It must not refer to `self`: the collector cannot see through native code to free a cycle."""
            on_damage(f"expert {expert} of {name}", partial(_restore_expert, native, file, span, read, expert))

        start = file.data.data_ptr() + span.offset
        pages = native.ExpertPages(start, span.block_bytes, span.checksums, self._reads_ahead, repair)
        self._pages.append(pages)
        if self._leader is None:
            self._leader = pages
        else:
            self._leader.lead(pages)
        return pages


def _restore_expert(native: ModuleType, file: WeightFile, span: Span, read: ReadExperts, expert: int) -> None:
    ops = CpuBackend(num_threads=1, native=native)  # the model's own pool is in the middle of a step
    data = ops.load_experts(*read(range(expert, expert + 1)), 1).stacked.panel_bytes
    if checksums_of(ops, data, span.block_bytes) != [span.checksums[expert]]:
        raise DamagedFileError("the model's own files now give other bytes")
    file.restore(span.offset + expert * span.block_bytes, data)
