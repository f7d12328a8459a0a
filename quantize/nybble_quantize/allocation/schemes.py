"""The ways in which a matrix can be stored, and which of them a recipe allows."""

from fnmatch import fnmatchcase
from typing import Literal

from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError
from nybble_quantize.job.recipe import WHOLE_BITS, Override, Recipe

Part = Literal["block", "tied", "embedding", "head"]

_LEAST_BITS: dict[Part, int] = {"block": 2, "tied": 8, "embedding": 4, "head": 6}  # in the plain recipe
_MOST_PAIR_BITS = 4  # the code of a pair is at most a byte


class SchemeOptions:
    """The schemes of one recipe for one model."""

    def __init__(self, recipe: Recipe, width: int, input_widths: list[int]) -> None:
        """`width` is the model's hidden size, and `input_widths` those of its layers."""
        self._recipe, self._steps = recipe, recipe.steps
        self._widths = (2, 3, 4, 8) if recipe.target == "gptq" else WHOLE_BITS
        self._is_narrow = width < 2048  # narrow models lose far more to a large group than wide ones do
        self.group_size = recipe.group_size or (64 if self._is_narrow else 128)
        if recipe.target != "nybble" and not recipe.group_size:  # other tools' kernels want whole groups
            self.group_size = next((g for g in (128, 64) if not any(k % g for k in input_widths)), 32)

    def plain(self, bits: int, group_size: int | None = None) -> WeightFormat:
        """The scheme for that many bits a weight when nothing is allocated."""
        group_size = group_size or self.group_size
        if bits not in self._widths:
            raise NybbleError(f"The gptq format has no {bits}-bit weights.", "Use 2, 3, 4 or 8 bits.")
        if self._recipe.target != "nybble":
            return WeightFormat(bits=bits, group_size=group_size)
        if self._steps.rounding == "higgs" and bits <= _MOST_PAIR_BITS and group_size > 32:
            return _pairs(2 * bits, group_size)
        # Rotated weights are centred, and with 256 levels a zero point gains less than it weighs.
        has_zeros = self._steps.rounding == "hqq" or (bits < 8 and not self._steps.rotate)
        return WeightFormat(bits=bits, group_size=group_size, has_zeros=has_zeros)

    def uniform(self, part: Part, bits: int) -> WeightFormat:
        return self.plain(max(bits, _LEAST_BITS[part]))

    def budget_bits(self, part: Part, bits: float) -> float:
        """The bits a weight, scales and zeros counted, that --bits stands for: those of uniform `rtn`."""
        bits = max(bits, _LEAST_BITS[part])
        return bits + (16 if bits == 8 or self._recipe.target != "nybble" else 32) / self.group_size

    def options(self) -> list[WeightFormat]:
        """What an allocation chooses from."""
        groups = [self.group_size]
        if not self._recipe.group_size and self._recipe.target == "nybble":
            # Groups of 32 are slower to decode, so they are kept for the weights that need them most.
            groups = [32] * (self._is_narrow and not self._steps.rotate) + [self.group_size, 2 * self.group_size]
        schemes = [self.plain(bits, group_size) for bits in self._widths for group_size in groups]
        if self._steps.rounding == "higgs":
            schemes += [_pairs(5, group_size) for group_size in groups]
        elif self._steps.rounding != "hqq" and self._recipe.target == "nybble":
            schemes += [
                WeightFormat(bits=s.bits, group_size=s.group_size, has_zeros=not s.has_zeros)
                for s in schemes
                if s.bits < 8
            ]
        return schemes

    def overridden(self, modules: list[str]) -> dict[str, WeightFormat | None]:
        """None leaves a matrix as it is. Of several overrides that match, the last wins."""
        fixed: dict[str, WeightFormat | None] = {}
        for override in map(Override.parse, self._recipe.overrides):
            matching = [module for module in modules if fnmatchcase(f".{module}", f"*.{override.pattern}")]
            if not matching:
                raise NybbleError(
                    f"--override {override.pattern} matches no matrix.",
                    f"Use the end of a name such as {modules[0]} or {modules[-1]}, with * for any text.",
                )
            scheme = None if override.bits is None else self.plain(override.bits, override.group_size)
            fixed |= dict.fromkeys(matching, scheme)
        return fixed


def _pairs(bits: int, group_size: int) -> WeightFormat:
    """HIGGS's format, in which a code of `bits` stands for two weights."""
    return WeightFormat(type="codebook", bits=bits, group_size=group_size, weights_per_code=2)


def parts_of(layout: Layout) -> dict[str, Part]:
    """Every matrix that is quantized, in the order in which they run."""
    tied = layout.spec.tie_word_embeddings
    parts: dict[str, Part] = {layout.names.embedding: "tied" if tied else "embedding"}
    for layer in range(layout.spec.num_layers):
        parts |= dict.fromkeys(layout.matrices(layer), "block")
    return parts if tied else parts | {layout.head: "head"}
