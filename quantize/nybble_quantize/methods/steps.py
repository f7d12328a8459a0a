"""The steps that a method applies to each matrix."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class Steps:
    """The scaling, rotation and rounding that each matrix gets. A `--method` is a choice of these."""

    rounding: Literal["rtn", "hqq", "gptq", "higgs"]
    scales: Literal["none", "balanced", "searched"] = "none"  # of the input channels
    rotate: bool = False
    carry: bool = False  # make up for the error of the layers before
    signed_scales: bool = True  # whether a group's scale may be negative, which other tools' formats do not allow

    @property
    def calibrates(self) -> bool:
        """Whether these steps need the activations of a calibration text."""
        return self.rounding == "gptq" or self.scales == "searched" or self.carry

    @property
    def transforms(self) -> bool:
        """Whether matrices get an input transform."""
        return self.rotate or self.scales != "none"
