"""The steps that a method applies to each matrix."""

from dataclasses import dataclass, replace
from typing import Literal

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import SublayerSpec

HADAMARD_SIZES = (16, 32, 64, 128, 256, 512, 1024)
DEFAULT_HADAMARD_SIZE = 128  # larger blocks gain little, and a tensor rank must keep each block that it touches
PATH_COUNTS = (2, 4, 8, 16, 32, 64)  # the widths of beam that the trellis search takes
DEFAULT_NUM_PATHS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Steps:
    """The scaling, rotation and rounding that each matrix gets. A `--method` is a choice of these."""

    rounding: Literal["rtn", "hqq", "gptq", "higgs"]
    scales: Literal["none", "balanced", "searched"] = "none"  # of the input channels
    rotate: bool = False
    hadamard_size: int = DEFAULT_HADAMARD_SIZE  # the most inputs that are rotated together
    trellis: Literal["never", "if_fast", "always"] = "never"  # where matrices get trellis codes
    num_paths: int = DEFAULT_NUM_PATHS  # that the search for a trellis weight keeps
    carry: bool = False  # make up for the error of the layers before
    portable_grid: bool = False  # only positive scales and whole zero points, as other tools' formats need
    foldable_scales: bool = False  # scale only those inputs whose scales an export can fold into earlier weights
    gguf_blocks: bool = False  # the formats are GGUF's block types, whose scales are never rounded again

    @property
    def calibrates(self) -> bool:
        """Whether these steps need the activations of a calibration text."""
        return self.rounding == "gptq" or self.scales == "searched" or self.carry

    @property
    def transforms(self) -> bool:
        """Whether matrices get an input transform."""
        return self.rotate or self.scales != "none"

    def at(self, sublayer: SublayerSpec, site: Site) -> "Steps":
        """The steps for the matrices of one site."""
        absorber = sublayer.scale_absorber(site)
        # A norm takes scales exactly. A projection would take them into its own, which are fp16.
        folds = isinstance(absorber, NormSpec) if self.gguf_blocks else absorber is not None
        return replace(self, scales="none") if self.foldable_scales and not folds else self

    def at_tables(self) -> "Steps":
        """The steps for the embeddings and the head."""
        return replace(self, scales="none") if self.foldable_scales else self
