"""The user's settings for quantizing, and the widths that follow from them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from nybble_model.compute import Device
from nybble_model.errors import NybbleError, check_choice, check_positive
from nybble_model.spec import ModelSpec

Method = Literal["auto", "rtn", "gptq"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    """How one matrix is stored."""

    bits: int
    group_size: int

    @property
    def has_zeros(self) -> bool:
        return self.bits < 8  # with 256 levels, a zero point gains less than it weighs


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    method: Method = "auto"
    bits: int = 4
    group_size: int | None = None
    calibration: Path | None = None  # None: the corpus that ships with the package
    samples: int | None = None
    seq_len: int | None = None
    device: Device = "auto"
    evidence_tokens: int | None = None  # None: as many as the device can afford

    def __post_init__(self) -> None:
        check_choice("--method", self.method, get_args(Method))
        check_choice("--bits", self.bits, (2, 3, 4, 5, 6, 8))
        check_choice("--device", self.device, get_args(Device))
        if self.group_size is not None:
            check_choice("--group-size", self.group_size, (32, 64, 128, 256, 512, 1024))
        check_positive("--samples", self.samples)
        check_positive("--seq-len", self.seq_len)
        if self.method == "rtn" and (self.calibration or self.samples or self.seq_len):
            raise NybbleError(
                "--method rtn uses no calibration text.",
                "Leave out --calibration, --samples and --seq-len, or use --method gptq.",
            )

    def resolved(self, spec: ModelSpec) -> "Recipe":
        """With a method and a group size chosen, and the window settings if it calibrates."""
        method = "gptq" if self.method == "auto" else self.method
        # Narrow models lose far more to a large group than wide ones do.
        group_size = self.group_size or (128 if spec.hidden_size >= 2048 else 32)
        if method == "rtn":
            return replace(self, group_size=group_size)
        context = spec.max_position_embeddings
        if self.seq_len and self.seq_len > context:
            raise NybbleError(f"--seq-len {self.seq_len} exceeds the model's context.", f"Use {context} or less.")
        seq_len = self.seq_len or min(512, context)
        return replace(self, method=method, group_size=group_size, samples=self.samples or 64, seq_len=seq_len)

    def scheme(self, part: Literal["block", "tied", "embedding", "head"]) -> Scheme:
        assert self.group_size is not None
        bits = max(int(self.bits), {"block": 2, "tied": 8, "embedding": 4, "head": 6}[part])
        return Scheme(bits=bits, group_size=max(self.group_size, 64) if bits == 8 else self.group_size)
