"""The schemes, or weight formats, that a recipe allows a matrix to have."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal

from nybble_kernels.trellis import CODES
from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError
from nybble_model.planning.sizes import SizedMatrix
from nybble_quantize.allocation.settings import WHOLE_BITS, Override, SizeSettings
from nybble_quantize.methods.steps import Steps

# "tied" is an embedding that is the head too, and "layer" any matrix inside a decoder layer.
MatrixKind = Literal["layer", "tied", "embedding", "head"]

LEAST_BITS: dict[MatrixKind, int] = {"layer": 0, "tied": 8, "embedding": 4, "head": 6}  # in the plain recipe
_MOST_PAIR_BITS = 4  # the code of a pair is at most a byte
_TRELLIS_GROUP_STEP = 128
_TARGET_BITS = {"gptq": (2, 3, 4, 8), "awq": (4,)}


class SchemeOptions:
    """The schemes of one recipe for one model."""

    def __init__(self, settings: SizeSettings, hidden_size: int, input_widths: list[int]) -> None:
        """`input_widths` are those of the matrices in the model's layers."""
        self._settings = settings
        self._steps = settings.steps
        self._is_exported = settings.target != "nybble"
        self._exports_zeros = settings.target == "awq"  # that format always stores them
        self._widths = _TARGET_BITS.get(settings.target, WHOLE_BITS)
        self._is_narrow = hidden_size < 2048  # narrow models lose far more to a large group than wide ones do
        self.group_size = settings.group_size or self._usual_group_size(input_widths)
        # A trellis code needs no scales to follow its weights' sizes, so they only have to suit the cuts between ranks.
        self._trellis_group_size = settings.group_size or (1024 if hidden_size <= 2048 else 512)

    @property
    def reference(self) -> WeightFormat:
        """The scheme at which sensitivities are measured."""
        return self.without_search(4, self.group_size)

    def plain(self, bits: int, group_size: int | None = None) -> WeightFormat:
        """The scheme for that many bits a weight when nothing is allocated."""
        trellis_group_size = group_size or self._trellis_group_size
        if self._steps.trellis == "always" and bits in CODES and trellis_group_size % _TRELLIS_GROUP_STEP == 0:
            return WeightFormat(type="trellis", bits=bits, group_size=trellis_group_size)
        return self.without_search(bits, group_size or self.group_size)

    def without_search(self, bits: int, group_size: int) -> WeightFormat:
        """The scheme for that many bits a weight, if it is to be no trellis code."""
        if bits not in self._widths:
            cause = f"The {self._settings.target} format has no {bits}-bit weights."
            raise NybbleError(cause, f"Use {' or '.join(map(str, self._widths))} bits, or another --target.")
        if self._is_exported:
            return WeightFormat(bits=bits, group_size=group_size, has_zeros=self._exports_zeros)
        if self._steps.rounding == "higgs" and bits <= _MOST_PAIR_BITS and group_size > 32:
            return _pairs(2 * bits, group_size)
        # Rotated weights are centred, and with 256 levels a zero point gains less than it weighs.
        has_zeros = self._steps.rounding == "hqq" or (bits < 8 and not self._steps.rotate)
        return WeightFormat(bits=bits, group_size=group_size, has_zeros=has_zeros)

    def uniform(self, module: str, kind: MatrixKind, bits: int) -> WeightFormat:
        """The scheme of a matrix in a model of one width. The tables get no fewer bits than they need."""
        return self.plain(max(bits, LEAST_BITS[kind]))

    def budget_bits(self, kind: MatrixKind, bits: float) -> float:
        """The bits a weight, scales and zeros counted, that --bits stands for: those of uniform `rtn`."""
        bits = max(bits, LEAST_BITS[kind])
        has_zeros = self._exports_zeros if self._is_exported else bits != 8
        bits_per_group = 32 if has_zeros else 16
        return bits + bits_per_group / self.group_size

    def options(self) -> list[WeightFormat]:
        """What an allocation chooses from."""
        group_sizes = [self.group_size]
        if not self._settings.group_size and not self._is_exported:
            group_sizes.append(2 * self.group_size)
            # Groups of 32 are slower to decode, so they are kept for the weights that need them most.
            if self._is_narrow and not self._steps.rotate:
                group_sizes.insert(0, 32)
        schemes = [self.without_search(bits, group_size) for bits in self._widths for group_size in group_sizes]
        if self._steps.rounding == "higgs":
            schemes += [_pairs(5, group_size) for group_size in group_sizes]
        elif self._steps.rounding != "hqq" and not self._is_exported:
            schemes += [replace(scheme, has_zeros=not scheme.has_zeros) for scheme in schemes if scheme.bits < 8]
        if self._steps.trellis != "never" and self._trellis_group_size % _TRELLIS_GROUP_STEP == 0:
            schemes += [WeightFormat(type="trellis", bits=bits, group_size=self._trellis_group_size) for bits in CODES]
        return schemes

    def takes(self, module: str, scheme: WeightFormat) -> bool:
        """Whether a matrix can have one of the `options`."""
        return True

    def stored_bytes(self, scheme: WeightFormat, size: SizedMatrix) -> int:
        """What a matrix of that scheme and size in memory takes of the budget."""
        return size.nbytes

    def overridden(self, modules: list[str]) -> dict[str, WeightFormat | None]:
        """The schemes that --override fixes. None leaves a matrix as it is. Of several that match, the last wins."""
        fixed: dict[str, WeightFormat | None] = {}
        for override in map(Override.parse, self._settings.overrides):
            matching = [module for module in modules if fnmatchcase(f".{module}", f"*.{override.pattern}")]
            if not matching:
                raise NybbleError(
                    f"--override {override.pattern} matches no matrix.",
                    f"Use the end of a name such as {modules[0]} or {modules[-1]}, with * for any text.",
                )
            fixed |= {module: self._overriding(module, override) for module in matching}
        return fixed

    def _overriding(self, module: str, override: Override) -> WeightFormat | None:
        if override.block_type is not None:
            cause = f"--override {override.pattern}={override.block_type} names a block type of GGUF."
            raise NybbleError(cause, "Give a width, or quantize with --target gguf.")
        return None if override.bits is None else self.plain(override.bits, override.group_size)

    def _usual_group_size(self, input_widths: list[int]) -> int:
        if not self._is_exported:
            return 64 if self._is_narrow else 128
        for group_size in (128, 64):  # other tools' kernels want whole groups
            if all(width % group_size == 0 for width in input_widths):
                return group_size
        return 32


def _pairs(bits: int, group_size: int) -> WeightFormat:
    """HIGGS's format, in which a code of `bits` stands for two weights."""
    return WeightFormat(type="codebook", bits=bits, group_size=group_size, weights_per_code=2)


def matrix_kinds(layout: Layout) -> dict[str, MatrixKind]:
    """Every matrix that is quantized, by module, in the order in which they run."""
    is_tied = layout.spec.tie_word_embeddings
    kinds: dict[str, MatrixKind] = {layout.names.embedding: "tied" if is_tied else "embedding"}
    kinds |= dict.fromkeys(layout.token_tables[1:], "embedding")
    for index in range(layout.spec.num_layers):
        kinds |= dict.fromkeys(layout.matrices(index), "layer")
    if not is_tied:
        kinds[layout.head] = "head"
    return kinds


def steps_by_module(layout: Layout, steps: Steps) -> dict[str, Steps]:
    """The steps that each matrix of `matrix_kinds` gets."""
    by_module = dict.fromkeys(matrix_kinds(layout), steps.at_tables())
    for layer in layout.spec.layers:
        for sublayer in layer.sublayers:
            for site in sublayer.sites:
                by_module |= dict.fromkeys(site.modules, steps.at(sublayer, site))
    return by_module
