"""What a user can ask of a checkpoint's size and formats. It imports no torch."""

import re
from dataclasses import dataclass
from typing import Literal, Protocol

from nybble_model.errors import NybbleError, check_choice
from nybble_quantize.methods.steps import Steps

Target = Literal["nybble", "gptq", "awq", "compressed-tensors", "gguf"]

WHOLE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True, slots=True)
class Override:
    """A width, and maybe a group size, that the user has fixed for the matrices that match a pattern."""

    pattern: str  # matches the end of a module's name, with * for any text
    bits: int | None  # None leaves the matrix as it is, unless there is a `block_type`
    group_size: int | None
    block_type: str | None = None  # one of GGUF's

    @staticmethod
    def parse(text: str) -> "Override":
        """Read PATTERN=BITS, PATTERN=BITS:GROUP_SIZE, PATTERN=BLOCK_TYPE or PATTERN=dense."""
        value = r"dense|([0-9]{1,2})(?::([0-9]{1,5}))?|((?i:i?q[0-9]\w{0,6}))"
        found = re.fullmatch(rf"\s*([^=\s]+)\s*=\s*(?:{value})\s*", text)
        if not found:
            raise NybbleError(
                f"--override cannot be {text!r}.", "Write it as lm_head=8, 'layers.0.*=6:64' or down_proj=dense."
            )
        bits = int(found[2]) if found[2] else None
        group_size = int(found[3]) if found[3] else None
        if bits is not None:
            check_choice(f"The width in --override {text}", bits, WHOLE_BITS)
        if group_size is not None:
            check_choice(f"The group size in --override {text}", group_size, GROUP_SIZES)
        return Override(found[1], bits, group_size, found[4].upper() if found[4] else None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Fit:
    """The load that a server of the checkpoint must hold."""

    devices: str  # such as 24GB or 4x24GB
    max_model_len: int | None  # None: the model's own
    max_num_seqs: int


class SizeSettings(Protocol):
    """The part of a recipe that allocation reads."""

    @property
    def bits(self) -> float | None: ...

    @property
    def fit(self) -> Fit | None: ...

    @property
    def group_size(self) -> int | None: ...

    @property
    def allocation(self) -> str: ...

    @property
    def overrides(self) -> tuple[str, ...]: ...

    @property
    def target(self) -> Target: ...

    @property
    def steps(self) -> Steps: ...
