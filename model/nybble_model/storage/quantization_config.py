"""Reads a folder's quantization settings, and refuses those that no reader takes.

It needs neither torch nor the weights, so a Hub model is refused before they are downloaded.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.textfiles import read_json_object

# Where tools kept their settings before transformers read them from config.json.
_GPTQ_AND_AWQ_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
SIDE_FILES = (*_GPTQ_AND_AWQ_FILES, _MODELOPT_FILE)
HQQ_PICKLE = "qmodel.pt"
GGUF = "gguf"  # the name of that format, whatever types a file's tensors have
# transformers ignores a quant_method that it does not know, and fills the matrices that it misses at random.
# It finds no weights at all if their index has a name of our own.
NYBBLE_INDEX_STEM = "nybble"
# What transformers saves of our packed layers has our quant_method too, and this key in place of a manifest.
PACKED_MODULES = "packed_modules"
SAVE_PRETRAINED = "nybble-transformers"  # the name of that format
CT_FORMATS = (
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
# ModelOpt's names for what we read of it, each with the format of its weights.
MODELOPT_ALGORITHMS = {"NVFP4": "NVFP4", "W4A16_NVFP4": "NVFP4", "FP8": "FP8", "FP8_PER_CHANNEL_PER_TOKEN": "FP8"}
MODELOPT_MIXED = "MIXED_PRECISION"  # each module's is then listed under `quantized_layers`

# By method, the values that we read of each setting that changes the layout. A missing or null one is fine.
_UNSET: tuple[object, ...] = ({}, [], False)
_GPTQMODEL = {"pack_dtype": ("int32", "torch.int32"), "rotation": _UNSET, "adapter": _UNSET, "activation": _UNSET}
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "nybble": {},
    "gptq": {"bits": (2, 3, 4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": _UNSET, **_GPTQMODEL},
    "awq": {"bits": (4,), "checkpoint_format": ("gemm", "gemv"), "zero_point": (True,), **_GPTQMODEL},
    "compressed-tensors": {
        "format": (*CT_FORMATS, "mixed-precision"),
        "quantization_status": ("compressed", "frozen"),  # early releases left it at frozen
        "transform_config": _UNSET,
        "sparsity_config": _UNSET,
        "moe_sparsity_config": _UNSET,
    },
    "fp8": {"fmt": ("e4m3",), "activation_scheme": ("dynamic", "static"), "expert_dtype": ("fp8",)},
    "mxfp4": {},
    "modelopt": {},
    "hqq": {},
    "bitsandbytes": {"bnb_4bit_quant_type": ("nf4", "fp4")},
    "higgs": {"bits": (2, 3, 4), "p": (1, 2), "group_size": (64, 128, 256)},
}
_ALIASES = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "version": "checkpoint_format",
    "format": "checkpoint_format",
    "method": "quant_method",
}
_MUST_AGREE = ("quant_method", "bits", "group_size", "checkpoint_format", "pack_dtype", "dynamic")


@dataclass(frozen=True, slots=True)
class QuantizationSettings:
    """The format that a model was quantized in, and the settings of the tool that did it."""

    method: str  # a `quant_method`, `SAVE_PRETRAINED`, `GGUF` or "dense"
    config: Config

    @property
    def float_formats(self) -> list[str]:
        """The formats that the weights were rounded to, if all of them are FP8 or FP4. Otherwise none."""
        if self.method in ("fp8", "mxfp4"):
            return [self.method.upper()]
        if self.method == "modelopt":
            return sorted({MODELOPT_ALGORITHMS[name] for name in modelopt_algorithms(self.config)})
        if self.method == "compressed-tensors":
            return _compressed_float_formats(self.config)
        return []

    @property
    def can_be_source(self) -> bool:
        """Whether the quantizer may start from such a model. Some are published in FP8 or FP4 alone."""
        return self.method == "dense" or bool(self.float_formats)

    def weight_stems(self) -> list[str]:
        """The names of weight files, less their endings, that this format tries before the usual ones."""
        if self.method == "nybble":
            return [NYBBLE_INDEX_STEM]
        if self.method != "gptq":
            return []
        fields = self.config.fields
        default_stem = f"gptq_model-{fields.get('bits')}bit-{fields.get('group_size')}g"
        stated_stem = self.config.get("model_file_base_name", str, None)
        return [stated_stem, default_stem] if stated_stem else [default_stem]


def read_settings(folder: Path, *, has_hqq_pickle: bool = False) -> QuantizationSettings:
    """Read a folder's quantization settings. `has_hqq_pickle` tells of a qmodel.pt that is not downloaded yet."""
    if is_gguf(folder):
        return QuantizationSettings(GGUF, Config({}))
    config = Config(read_json_object(folder / "config.json")).child("quantization_config")
    method = config.get("quant_method", str, None)
    if method == "nybble" and PACKED_MODULES in config.fields:
        return QuantizationSettings(SAVE_PRETRAINED, config)
    if method is None and (config.fields.get("load_in_4bit") or config.fields.get("load_in_8bit")):
        method = "bitsandbytes"
    elif method is None and (has_hqq_pickle or (folder / HQQ_PICKLE).exists()):
        method = "hqq"
    elif _is_modelopt(folder, method, config):
        method = "modelopt"
        if "quant_algo" not in config.fields and (folder / _MODELOPT_FILE).is_file():
            config = Config(read_json_object(folder / _MODELOPT_FILE), _MODELOPT_FILE).child("quantization")
        modelopt_algorithms(config)
    elif method is None or method.lower() in ("gptq", "awq"):
        config = _merge_side_files(folder, config)
        if not config.fields:
            return QuantizationSettings("dense", config)
        method = config.get("quant_method", str, None) or _unnamed_method(config)
    _check_supported(folder, method, config)
    return QuantizationSettings(method, config)


def modelopt_algorithms(config: Config) -> set[str]:
    """The `quant_algo` of every module in ModelOpt's settings. One that we do not read is refused."""
    schemes = [config]
    if config.choice("quant_algo", (*MODELOPT_ALGORITHMS, MODELOPT_MIXED)) == MODELOPT_MIXED:
        layers = config.child("quantized_layers")
        schemes = [layers.child(module) for module in layers.fields]
    return {scheme.choice("quant_algo", tuple(MODELOPT_ALGORITHMS)) for scheme in schemes}


def _is_modelopt(folder: Path, method: str | None, config: Config) -> bool:
    """Its older releases name no method, and the oldest write nothing into config.json."""
    if method is not None:
        return method in ("modelopt", "modelopt_fp4", "modelopt_mixed")
    return "quant_algo" in config.fields or (folder / _MODELOPT_FILE).is_file()


def _compressed_float_formats(config: Config) -> list[str]:
    groups = config.child("config_groups")
    formats = set()
    for name in groups.fields:
        scheme = groups.child(name).child("weights")
        if not scheme.fields:
            continue
        if scheme.fields.get("type") != "float":
            return []
        if scheme.fields.get("num_bits") == 8:
            formats.add("FP8")
        else:
            formats.add("MXFP4" if scheme.fields.get("group_size") == 32 else "NVFP4")
    return sorted(formats)


def _check_supported(folder: Path, method: str, config: Config) -> None:
    if method not in _SUPPORTED:
        raise NybbleError(
            f"{folder} was quantized with {method!r}, a format that nybble does not read.",
            f"Use the unquantized model, or a copy in one of these: {', '.join(_SUPPORTED)}.",
        )
    for name, values in _SUPPORTED[method].items():
        config.choice(name, values, None)
    backend = str(config.fields.get("backend")).lower().replace("_", "-")
    if method == "awq" and backend == "llm-awq":
        config.unsupported("backend")


def _merge_side_files(folder: Path, main: Config) -> Config:
    """GPTQ's and AWQ's settings from all three files, under one spelling."""
    sides = [Config(read_json_object(folder / name), name) for name in _GPTQ_AND_AWQ_FILES if (folder / name).is_file()]
    files = [file for file in (main, *sides) if file.fields]
    fields: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for file in files:
        for spelling, value in file.fields.items():
            name = _ALIASES.get(spelling, spelling)
            if value is None or value == {}:
                continue
            if name in _MUST_AGREE and isinstance(value, str):
                value = value.lower()
            origin = f"{file.source} sets {spelling} to {value!r}"
            if name not in fields:
                fields[name] = value
                origins[name] = origin
            elif name in _MUST_AGREE and fields[name] != value:
                raise NybbleError(f"{origins[name]}, but {origin}.", "Correct the one that is wrong.")
    return Config(fields, " with ".join(file.source for file in files))


def _unnamed_method(config: Config) -> str:
    """Old files name none. Only AWQ's have `zero_point`, and other tools' have neither key."""
    if "zero_point" in config.fields:
        return "awq"
    has_gptq_keys = "bits" in config.fields and "desc_act" in config.fields
    if not has_gptq_keys and "quantize_config.json" not in config.source:
        config.reject("quant_method", "it must name a format")
    return "gptq"
