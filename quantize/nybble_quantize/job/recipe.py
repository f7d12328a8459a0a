"""The user's settings for quantizing."""

import re
from dataclasses import dataclass, replace
from typing import Literal, get_args

from nybble_model.architecture.spec import ModelSpec
from nybble_model.compute import Device
from nybble_model.errors import NybbleError, check_choice, check_positive
from nybble_quantize.methods.steps import Steps

Method = Literal["auto", "rtn", "hqq", "gptq", "awq", "higgs"]
Allocation = Literal["auto", "measured", "weights", "uniform"]
Target = Literal["nybble", "gptq", "compressed-tensors"]

WHOLE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128, 256, 512, 1024)


METHODS: dict[Method, Steps] = {
    "auto": Steps(rounding="gptq", scales="balanced", rotate=True, carry=True),
    "rtn": Steps(rounding="rtn"),
    "hqq": Steps(rounding="hqq"),
    "gptq": Steps(rounding="gptq"),
    "awq": Steps(rounding="rtn", scales="searched"),
    "higgs": Steps(rounding="higgs", scales="balanced", rotate=True),
}


@dataclass(frozen=True, slots=True)
class Override:
    pattern: str  # matches the end of a module's name, with * for any text
    bits: int | None  # None leaves the matrix as it is
    group_size: int | None

    @staticmethod
    def parse(text: str) -> "Override":
        found = re.fullmatch(r"\s*([^=\s]+)\s*=\s*(?:dense|([0-9]{1,2})(?::([0-9]{1,5}))?)\s*", text)
        if not found:
            raise NybbleError(
                f"--override cannot be {text!r}.", "Write it as lm_head=8, 'layers.0.*=6:64' or down_proj=dense."
            )
        bits, group_size = (None if number is None else int(number) for number in found.groups()[1:])
        if bits is not None:
            check_choice(f"The width in --override {text}", bits, WHOLE_BITS)
        if group_size is not None:
            check_choice(f"The group size in --override {text}", group_size, GROUP_SIZES)
        return Override(found[1], bits, group_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class Fit:
    """The load that a server of the checkpoint must hold."""

    devices: str  # such as 24GB or 4x24GB
    max_model_len: int | None = None  # None: the model's own
    max_num_seqs: int = 1

    def __post_init__(self) -> None:
        check_positive("--max-model-len", self.max_model_len)
        check_positive("--max-num-seqs", self.max_num_seqs)


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    method: Method = "auto"
    bits: float | None = None  # None: 4, or what `fit` allows
    fit: Fit | None = None
    group_size: int | None = None
    allocation: Allocation = "auto"
    overrides: tuple[str, ...] = ()
    target: Target = "nybble"
    calibration: str | None = None  # None: the corpus that ships with the package
    samples: int | None = None
    seq_len: int | None = None
    device: Device = "auto"
    tokenizer: str | None = None  # a folder, for a model that has none of its own
    evidence_tokens: int | None = None  # None: as many as the device can afford
    custom_steps: Steps | None = None  # in place of the method's, for ablations

    def __post_init__(self) -> None:
        check_choice("--method", self.method, get_args(Method))
        check_choice("--allocation", self.allocation, get_args(Allocation))
        check_choice("--target", self.target, get_args(Target))
        check_choice("--device", self.device, get_args(Device))
        if self.group_size is not None:
            check_choice("--group-size", self.group_size, GROUP_SIZES)
        check_positive("--samples", self.samples or None)
        check_positive("--seq-len", self.seq_len)
        for text in self.overrides:
            Override.parse(text)
        self._check_size()
        self._check_method()

    @property
    def steps(self) -> Steps:
        steps = self.custom_steps or METHODS[self.method]
        if self.method == "auto" and self.samples == 0:
            steps = replace(steps, rounding="rtn", carry=False)
        if self.method == "auto" and self.target != "nybble":
            steps = replace(steps, scales="none", rotate=False)
        return steps

    @property
    def reads_text(self) -> bool:
        return self.steps.calibrates or self.allocation == "measured"

    def resolved(self, spec: ModelSpec) -> "Recipe":
        """With a size and an allocation chosen, and the window settings if it reads text."""
        bits = None if self.fit else self.bits or 4
        allocation = self.allocation
        if allocation == "auto":
            is_fixed = bits in WHOLE_BITS and (self.group_size or self.target != "nybble")
            allocation = "uniform" if is_fixed else "measured" if self.steps.calibrates else "weights"
        recipe = replace(self, bits=bits, allocation=allocation)
        if not recipe.reads_text:
            return recipe
        context = spec.max_position_embeddings
        if self.seq_len and self.seq_len > context:
            raise NybbleError(f"--seq-len {self.seq_len} exceeds the model's context.", f"Use {context} or less.")
        return replace(recipe, samples=self.samples or 64, seq_len=self.seq_len or min(512, context))

    def _check_size(self) -> None:
        if self.bits is not None and not (isinstance(self.bits, int | float) and 2 <= self.bits <= 8):
            raise NybbleError(f"--bits cannot be {self.bits!r}.", "Use a number from 2 to 8, such as 4 or 3.5.")
        if self.fit and self.bits is not None:
            raise NybbleError("--bits and --fit both set the size.", "Leave out one of them.")
        if self.allocation == "uniform" and (self.fit or self.bits not in (None, *WHOLE_BITS)):
            raise NybbleError(
                "--allocation uniform needs one of the widths 2, 3, 4, 5, 6 and 8.", "Set --bits so, or leave it out."
            )

    def _check_method(self) -> None:
        if self.samples == 0 and self.reads_text:
            needs = f"--method {self.method}" if self.steps.calibrates else "--allocation measured"
            raise NybbleError(f"--samples cannot be 0, because {needs} needs calibration text.", "Use 1 or more.")
        if not self.reads_text and (self.calibration or self.samples or self.seq_len):
            raise NybbleError(
                f"{'--samples 0' if self.samples == 0 else f'--method {self.method}'} uses no calibration text.",
                "Leave out --calibration, --samples and --seq-len, or use a method that calibrates.",
            )
        if self.target != "nybble" and self.method not in ("auto", "rtn", "gptq"):
            needs = "fractional zero points" if self.method == "hqq" else "a transform of each layer's input"
            raise NybbleError(
                f"--method {self.method} needs {needs}, which the {self.target} format cannot hold.",
                "Use auto, gptq or rtn with this --target.",
            )
        if self.method == "higgs" and self.group_size == 32:
            raise NybbleError("--method higgs cannot have groups of 32.", "Use --group-size 64 or more.")
