"""The schemes of --target gguf, which are GGUF's block types."""

from collections.abc import Iterable

from nybble_kernels.weight_format import SUPERBLOCK, WeightFormat
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError, check_choice
from nybble_model.export.gguf.matrices import WRITTEN_TYPES, run_lengths
from nybble_model.formats.gguf import weight_format
from nybble_model.planning.sizes import SizedMatrix
from nybble_quantize.allocation.schemes import LEAST_BITS, MatrixKind, SchemeOptions
from nybble_quantize.allocation.settings import Override, SizeSettings

_FORMATS = {name: weight_format(block_type) for name, block_type in WRITTEN_TYPES.items()}
_TYPES = {_FORMATS[name]: block_type for name, block_type in WRITTEN_TYPES.items()}
# By width, the type that stands for it, and the one for rows that are no multiple of a superblock.
_PLAIN_TYPES = {2: ["Q2_K"], 3: ["Q3_K"], 4: ["Q4_K", "IQ4_NL"], 5: ["Q5_K", "Q5_0"], 6: ["Q6_K"], 8: ["Q8_0"]}


class BlockOptions(SchemeOptions):
    """Each matrix can have the block types of which its rows are whole multiples."""

    def __init__(self, settings: SizeSettings, layout: Layout) -> None:
        spec = layout.spec
        super().__init__(settings, spec.hidden_size, [site.num_inputs for site in spec.sites()])
        self._run_lengths = run_lengths(layout)

    def check_rows(self, module: str) -> None:
        """Refuse a matrix that can have no type at all."""
        if not self.takes(module, self.reference):
            cause = f"GGUF's blocks hold 32 weights or more, and {module} has runs of {self._run_lengths[module]}."
            raise NybbleError(cause, f"Use --override {module.rpartition('.')[2]}=dense, or another --target.")

    @property
    def reference(self) -> WeightFormat:
        return _FORMATS["IQ4_NL"]

    def uniform(self, module: str, kind: MatrixKind, bits: int) -> WeightFormat:
        if kind != "layer":  # a table takes the next wider type that it can
            wide_enough = [width for width in _PLAIN_TYPES if width >= max(bits, LEAST_BITS[kind])]
            return self._first_taken(module, [name for width in wide_enough for name in _PLAIN_TYPES[width]])
        return self._first_taken(module, _PLAIN_TYPES[bits])

    def budget_bits(self, kind: MatrixKind, bits: float) -> float:
        bits = max(bits, LEAST_BITS[kind])
        return bits + (16 if bits == 8 else 32) / self.group_size

    def options(self) -> list[WeightFormat]:
        return list(_FORMATS.values())

    def takes(self, module: str, scheme: WeightFormat) -> bool:
        return self._run_lengths[module] % _TYPES[scheme].block_size == 0

    def stored_bytes(self, scheme: WeightFormat, size: SizedMatrix) -> int:
        """Those in the GGUF file, where the small scales are packed, and input scales are folded into the norms."""
        return size.shape[0] * _TYPES[scheme].row_bytes(size.shape[1])

    def _overriding(self, module: str, override: Override) -> WeightFormat | None:
        if override.group_size is not None:
            cause = f"--override {override.pattern} has a group size, which GGUF's block types fix."
            raise NybbleError(cause, "Give only a width, or a type such as Q6_K.")
        if override.block_type is not None:
            check_choice(f"The type in --override {override.pattern}", override.block_type, tuple(_FORMATS))
            return self._first_taken(module, [override.block_type])
        return None if override.bits is None else self._first_taken(module, _PLAIN_TYPES[override.bits])

    def _usual_group_size(self, input_widths: list[int]) -> int:
        """It sets only the budget. Without superblocks, no type has under 4.5 bits, as groups of 64 would."""
        has_superblocks = all(width % SUPERBLOCK == 0 for width in input_widths)
        return 128 if has_superblocks and not self._is_narrow else 64

    def _first_taken(self, module: str, names: Iterable[str]) -> WeightFormat:
        for name in names:
            if self.takes(module, _FORMATS[name]):
                return _FORMATS[name]
        raise NybbleError(
            f"{name} has blocks of {WRITTEN_TYPES[name].block_size} weights, "
            f"and {module} has runs of {self._run_lengths[module]}.",
            "Rows that are multiples of 32 can have 4, 5 or 8 bits, and any can stay dense. Set --bits or --override.",
        )
