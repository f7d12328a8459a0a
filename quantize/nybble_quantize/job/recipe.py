"""The settings for quantizing."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from nybble_model.architecture.spec import ModelSpec
from nybble_model.compute import Device
from nybble_model.errors import NybbleError, check_choice, check_positive
from nybble_model.settings import check_settings, number, setting
from nybble_quantize.allocation.settings import GROUP_SIZES, WHOLE_BITS, Fit, Override, Target
from nybble_quantize.data import amount
from nybble_quantize.data.corpora import BUILT_IN, SELF, short_name
from nybble_quantize.methods.steps import HADAMARD_SIZES, PATH_COUNTS, Steps

Method = Literal["auto", "trellis", "rtn", "hqq", "gptq", "awq", "higgs"]
Allocation = Literal["auto", "measured", "weights", "uniform"]

TEXT_FORMS = "Text, JSON lines, JSON, CSV or Parquet, a folder of them, or dataset:NAME[:CONFIG[:SPLIT]]."
CALIBRATION_FORMS = (
    f"{TEXT_FORMS} {SELF}: text that the model writes. {BUILT_IN}: a corpus of about 32,000 tokens. "
    "Default: that corpus, and beyond it the model's own text."
)

_SAMPLES = 64
_SEQ_LEN = 512
_SHORT_GROUPS = (16, 32, 64)  # too short for a trellis code

_TRELLIS = Steps(rounding="gptq", scales="balanced", rotate=True, carry=True, trellis="always")
METHODS: dict[Method, Steps] = {
    "auto": replace(_TRELLIS, trellis="if_fast"),
    "trellis": _TRELLIS,
    "rtn": Steps(rounding="rtn"),
    "hqq": Steps(rounding="hqq"),
    "gptq": Steps(rounding="gptq"),
    "awq": Steps(rounding="rtn", scales="searched"),
    "higgs": Steps(rounding="higgs", scales="balanced", rotate=True),
}


def _as_tuple(texts: str | Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def _check_group_size(flag: str, group_size: int) -> None:
    check_choice(flag, group_size, GROUP_SIZES)


def _check_hadamard_size(flag: str, size: int) -> None:
    check_choice(flag, size, HADAMARD_SIZES)


def _check_search_paths(flag: str, num_paths: int) -> None:
    check_choice(flag, num_paths, (0, *PATH_COUNTS))


def _check_samples(flag: str, samples: int) -> None:
    if samples != 0:
        check_positive(flag, samples)


def _default_samples(num_tokens: int, seq_len: int) -> int:
    """Windows that are shorter than usual do not become more."""
    return max(_SAMPLES, num_tokens // max(seq_len, _SEQ_LEN))


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """How to quantize a model: the method, the size and the calibration text."""

    method: Method = setting(
        "auto", "trellis loses least, and auto weighs that against speed. rtn, hqq and higgs read no text."
    )
    bits: float | None = setting(
        None,
        "Average bits per weight, before scales, from 1.5 to 8, such as 3.5. Default: 4.",
        check=number(lambda bits: 1.5 <= bits <= 8, "Use a number from 1.5 to 8, such as 4 or 3.5."),
    )
    fit: Fit | None = None  # in place of `bits`
    group_size: int | None = setting(
        None, "Weights that share a scale. With whole --bits, all layers get that width.", check=_check_group_size
    )
    hadamard_size: int | None = setting(
        None, "For auto, trellis and higgs: inputs that are rotated together. Default: 128.", check=_check_hadamard_size
    )
    allocation: Allocation = setting("auto", "How widths are shared out among the layers.")
    overrides: tuple[str, ...] = setting(
        (),
        "Fix a layer, as lm_head=8, 'layers.0.*=6:64' or down_proj=dense. Repeatable.",
        convert=_as_tuple,
        flag="--override",
        metavar="PATTERN=BITS",
    )
    target: Target = setting(
        "nybble", "Keep to what `nybble export` can write in that format. With gguf, -o may be a .gguf file."
    )
    calibration: str | None = setting(None, CALIBRATION_FORMS, convert=str)
    text_column: str | None = setting(
        None, "The column or field that holds the text, if it has no usual name.", aliases=("--calibration-column",)
    )
    samples: int | None = setting(
        None,
        "Calibration windows. Default: 64, or up to 512 for a wide model. With 0, auto and trellis read no text.",
        check=_check_samples,
    )
    seq_len: int | None = setting(None, "Tokens in a window. Default: 512.", check=check_positive)
    search_paths: int | None = setting(
        None,
        "Paths in the search for trellis codes, from 2 to 64. More lose less and take longer. Default: 16. "
        "With 0, auto uses no trellis codes.",
        check=_check_search_paths,
    )
    device: Device = "auto"  # the setting is declared in ComputeConfig
    tokenizer: str | None = None  # a folder, for a model that has none of its own
    measures_loss: bool = True  # without, the checkpoint records its probe but no evidence
    custom_steps: Steps | None = None  # in place of the method's, for ablations

    def __post_init__(self) -> None:
        check_settings(self)
        for text in self.overrides:
            Override.parse(text)
        if self.text_column is not None and self.calibration in (None, SELF, BUILT_IN):
            raise NybbleError("--text-column names a column of --calibration.", "Give that a table, or leave it out.")
        self._check_size()
        self._check_method()
        self._check_search()

    @property
    def steps(self) -> Steps:
        """What the method does to each matrix, given the other settings."""
        steps = self.custom_steps or METHODS[self.method]
        if self.method in ("auto", "trellis") and self.samples == 0:
            steps = replace(steps, rounding="rtn", carry=False)
        if self.method == "auto" and self.target != "nybble":
            scales = steps.scales if self.target == "gguf" else "none"
            steps = replace(steps, scales=scales, rotate=False, trellis="never")
        if self.target != "nybble":
            steps = replace(steps, portable_grid=True, foldable_scales=True, gguf_blocks=self.target == "gguf")
        if self.hadamard_size is not None:
            steps = replace(steps, hadamard_size=self.hadamard_size)
        if self.search_paths == 0:
            steps = replace(steps, trellis="never")
        elif self.search_paths is not None:
            steps = replace(steps, num_paths=self.search_paths)
        return steps

    @property
    def num_search_paths(self) -> int:
        """Those of the search for trellis codes, or 0 if the checkpoint can have none."""
        if self.steps.trellis == "never" or self._trellis_obstacle() is not None:
            return 0
        return self.steps.num_paths

    @property
    def reads_text(self) -> bool:
        """Whether the run needs calibration text."""
        return self.steps.calibrates or self.allocation == "measured"

    @property
    def num_tokens(self) -> int:
        """The most calibration tokens that the run uses: on any model, unless the recipe is resolved."""
        seq_len = self.seq_len or _SEQ_LEN
        return (self.samples or _default_samples(amount.MAX_TOKENS, seq_len)) * seq_len

    @property
    def writes_text(self) -> bool:
        """Of a resolved recipe: whether the model writes the calibration text, or what the built-in corpus lacks."""
        if not self.reads_text:
            return False
        return self.calibration == SELF or (self.calibration is None and self.num_tokens > amount.USUAL_TOKENS)

    @property
    def text_name(self) -> str:
        """Of a resolved recipe: what reports call its calibration text."""
        if self.calibration == SELF:
            return "the model's own text"
        if self.calibration is not None and self.calibration != BUILT_IN:
            return short_name(self.calibration)
        return "built-in corpus and the model's own text" if self.writes_text else "built-in corpus"

    def resolved(self, spec: ModelSpec) -> "Recipe":
        """A copy with a size and an allocation chosen, and the calibration windows too if it reads text."""
        bits = self.bits
        if bits is None and self.fit is None:
            bits = 4
        recipe = replace(self, bits=bits, allocation=self._choose_allocation(bits))
        if not recipe.reads_text:
            return recipe
        context = spec.max_position_embeddings
        if self.seq_len and self.seq_len > context:
            raise NybbleError(f"--seq-len {self.seq_len} exceeds the model's context.", f"Use {context} or less.")
        seq_len = self.seq_len or min(_SEQ_LEN, context)
        # Only Hessians need more text in a wider model. Sensitivities are measured on a few windows.
        num_tokens = amount.default_num_tokens(spec) if self.steps.calibrates else amount.USUAL_TOKENS
        samples = self.samples or _default_samples(num_tokens, seq_len)
        return replace(recipe, samples=samples, seq_len=seq_len)

    def _choose_allocation(self, bits: float | None) -> Allocation:
        if self.allocation != "auto":
            return self.allocation
        if bits in WHOLE_BITS and (self.group_size or self.target not in ("nybble", "gguf")):
            return "uniform"
        return "measured" if self.steps.calibrates else "weights"

    def _check_size(self) -> None:
        if self.fit and self.bits is not None:
            raise NybbleError("--bits and --fit both set the size.", "Leave out one of them.")
        if self.target == "gguf" and self.group_size is not None:
            remedy = "Leave it out. To choose a type, use --override 'layers.*=Q4_K'."
            raise NybbleError("GGUF's block types fix their own --group-size.", remedy)
        if self.allocation == "uniform" and (self.fit or self.bits not in (None, *WHOLE_BITS)):
            raise NybbleError(
                "--allocation uniform needs one of the widths 2, 3, 4, 5, 6 and 8.", "Set --bits so, or leave it out."
            )

    def _check_method(self) -> None:
        if self.samples == 0 and self.reads_text:
            needs = f"--method {self.method}" if self.steps.calibrates else "--allocation measured"
            raise NybbleError(f"--samples cannot be 0, because {needs} needs calibration text.", "Use 1 or more.")
        if not self.reads_text and (self.calibration or self.samples or self.seq_len):
            chosen = "--samples 0" if self.samples == 0 else f"--method {self.method}"
            raise NybbleError(
                f"{chosen} uses no calibration text.",
                "Leave out --calibration, --samples and --seq-len, or use a method that calibrates.",
            )
        if self.target != "nybble" and self.method not in ("auto", "rtn", "gptq", "awq"):
            needs = "fractional zero points" if self.method == "hqq" else "a rotation of each layer's input"
            raise NybbleError(
                f"--method {self.method} needs {needs}, which the {self.target} format cannot hold.",
                "Use auto, gptq, awq or rtn with this --target.",
            )
        if self.hadamard_size is not None and not self.steps.rotate:
            chosen = f"--method {self.method}" if self.target == "nybble" else f"--target {self.target}"
            raise NybbleError(f"{chosen} has no Hadamard rotation.", "Leave out --hadamard-size.")
        if self.method == "higgs" and self.group_size in (16, 32):
            raise NybbleError(
                f"--method higgs cannot have groups of {self.group_size}.", "Use --group-size 64 or more."
            )

    def _check_search(self) -> None:
        if self.method == "trellis" and self.search_paths == 0:
            raise NybbleError("--method trellis needs a search.", "Use --search-paths 2 or more, or --method auto.")
        if self.method == "trellis" and self.group_size in _SHORT_GROUPS:
            cause = f"--method trellis cannot have groups of {self.group_size}."
            raise NybbleError(cause, "Use --group-size 128 or more.")
        obstacle = self._trellis_obstacle()
        if self.search_paths and obstacle is not None:
            raise NybbleError(
                f"{obstacle} uses no trellis codes.", "Leave out --search-paths, or use --method trellis."
            )

    def _trellis_obstacle(self) -> str | None:
        """The setting, other than --search-paths, that rules trellis codes out."""
        if self.method not in ("auto", "trellis"):
            return f"--method {self.method}"
        if self.target != "nybble":
            return f"--target {self.target}"
        if self.group_size in _SHORT_GROUPS:
            return f"--group-size {self.group_size}"
        bits = 4 if self.bits is None and self.fit is None else self.bits
        if self.method == "auto" and self._choose_allocation(bits) == "uniform":
            return "--method auto at one width"
        return None


def quick_recipe(bits: float, device: Device, tokenizer: str | None) -> Recipe:
    """The recipe for a copy that is needed at once, such as that of `serve --bits`."""
    # A sound figure for the loss would take longer than all the rest, so none is recorded.
    return Recipe(samples=0, search_paths=0, bits=float(bits), device=device, tokenizer=tokenizer, measures_loss=False)
