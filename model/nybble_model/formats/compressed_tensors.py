"""Reads compressed-tensors checkpoints, as llm-compressor writes them.

weight_packed      int32 [N, K * bits / 32]   a bit stream along K, of signed codes plus 2 ** (bits - 1)
weight             int8 or FP8 [N, K]         in place of that, in the formats that do not pack
weight_scale       one for each group, row, tile or matrix
weight_zero_point  like weight_scale, as int8 or as a bit stream down N
weight_g_idx       int32 [K]                  each input's group, with act-order

fp4.py gives the layout of MXFP4 and NVFP4.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.fp4 import MXFP4_GROUP, NVFP4_GROUP, find_mxfp4, find_nvfp4, fp4_grouping
from nybble_model.formats.fp8 import ACTIVATION_SCALES, WEIGHT_ONLY, find_fp8, find_per_tile, fp8_grouping
from nybble_model.formats.grouping import Grouping, group_order, some_order
from nybble_model.formats.reader import FormatReader, Shape, matches
from nybble_model.formats.repack import Repacked, RowReader, as_bytes, by_tiles, pack, unpack
from nybble_model.storage.quantization_config import CT_FORMATS
from nybble_model.storage.tensor_store import CHECK_SAME_MODEL, FLOATS, INTEGERS, StoredTensor, TensorStore

_ACTIVATION_ZEROS = ("*.input_zero_point", "*.output_zero_point", "*.[qkv]_zero_point")
_NOT_SYMMETRIC = "the settings say that it is symmetric, but it has zero points"


class CompressedTensorsReader(FormatReader):
    """The reader for `quant_method: compressed-tensors`."""

    packed_fields = ("weight_packed", "weight_scale")

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        groups = settings.child("config_groups")
        self._schemes: dict[str, Config] = {}  # the `weights` of each target's group
        for name in groups.fields:
            group = groups.child(name)
            group.choice("format", (*CT_FORMATS, "dense"), None)
            if group.fields.get("input_activations") or group.fields.get("output_activations"):
                self._leave_unquantized("activations")
            self._schemes |= dict.fromkeys(group.strings("targets"), group.child("weights"))
        if settings.fields.get("kv_cache_scheme"):
            self._leave_unquantized("the KV cache")
        if not self._schemes:
            settings.reject("config_groups", "it must give some targets")
        self._targets = _Targets(self._schemes)
        self._ignored = _Targets(settings.strings("ignore"))

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        scheme = self._scheme_of(module)
        if scheme is None:
            return None
        grouping = _grouping(scheme, shape)
        if _is_act_order(scheme) and not grouping.has_one_group:
            return replace(grouping, order=some_order(shape[1]))
        return grouping

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.weight_packed" not in store and f"{module}.weight_scale" not in store:
            return None
        scheme = self._scheme_of(module)
        if scheme is None:
            cause = f"{module} is quantized, but config.json's quantization_config ignores it or has no group for it."
            raise NybbleError(cause, CHECK_SAME_MODEL)
        grouping = _grouping(scheme, shape)
        _check_stated_shape(store, module, shape)
        if _is_fp4(scheme):
            return _find_fp4(store, module, grouping)
        tile = _tile(scheme, shape)
        scales = find_per_tile(store, f"{module}.weight_scale", shape, tile)
        if f"{module}.weight_g_idx" in store or _is_act_order(scheme):
            group_index = store.find(f"{module}.weight_g_idx", shape[1:], INTEGERS).read()
            if not (group_index == -1).any():  # which means that it was never filled
                grouping = replace(grouping, order=group_order(module, group_index, grouping.group_size))
        if not grouping.is_codebook:
            return _find_integers(store, module, grouping, tile, scales)
        if grouping.order is not None:
            scheme.unsupported("actorder")
        _check_no_float_zeros(store, module)
        return find_fp8(store, module, shape, tile, scales)

    def _leave_unquantized(self, what: str) -> None:
        self.note(WEIGHT_ONLY.format(what))
        self.skippable = (*ACTIVATION_SCALES, *_ACTIVATION_ZEROS, "*.input_global_scale")

    def _scheme_of(self, module: str) -> Config | None:
        """The settings of a module's weights, or None if it is to stay dense. `ignore` beats any target."""
        class_name = self._class_name(module)
        target = self._targets.best_match(module, class_name)
        if target is None or self._ignored.best_match(module, class_name) is not None:
            return None
        scheme = self._schemes[target]
        return scheme if scheme.fields else None

    def _class_name(self, module: str) -> str:
        """The module's class in transformers."""
        if self.layout.is_transposed(module):
            return "Conv1D"
        if module in (*self.layout.token_tables, self.layout.names.position_embedding):
            return "Embedding"
        return "Linear"


class _Targets:
    """A list of module names, `re:` patterns and class names. It may name every expert of a model one by one."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._targets = set(targets)
        self._patterns = sorted(target for target in self._targets if target.startswith("re:"))

    def best_match(self, module: str, class_name: str) -> str | None:
        """An exact name beats a pattern, which beats a class."""
        if module in self._targets:
            return module
        for pattern in self._patterns:
            if matches(pattern.removeprefix("re:"), module):
                return pattern
        return class_name if class_name in self._targets else None


def _is_act_order(scheme: Config) -> bool:
    return scheme.fields.get("actorder") in ("group", "dynamic", True)


def _tile(scheme: Config, shape: Shape) -> Shape:
    """The rows and columns that share a scale."""
    implied_strategy = {None: "tensor", -1: "channel"}.get(scheme.get("group_size", int, None), "group")
    match scheme.choice("strategy", ("group", "channel", "tensor", "block"), implied_strategy):
        case "group":
            return 1, scheme.group_size("group_size", shape[1])
        case "channel":
            return 1, shape[1]
        case "block":
            return scheme.pair("block_structure")
        case _:
            return shape


def _is_fp4(scheme: Config) -> bool:
    return scheme.fields.get("type") == "float" and scheme.fields.get("num_bits") == 4


def _fp4_grouping(scheme: Config, shape: Shape) -> Grouping:
    group_size = scheme.choice("group_size", (NVFP4_GROUP, MXFP4_GROUP))
    scheme.choice("strategy", ("tensor_group" if group_size == NVFP4_GROUP else "group",), None)
    scheme.choice("symmetric", (True,), None)
    if _is_act_order(scheme):
        scheme.unsupported("actorder")
    return fp4_grouping(shape, group_size)


def _grouping(scheme: Config, shape: Shape) -> Grouping:
    scheme.choice("dynamic", (False,), None)
    if _is_fp4(scheme):
        return _fp4_grouping(scheme, shape)
    tile = _tile(scheme, shape)
    if scheme.choice("type", ("int", "float"), "int") == "float":
        scheme.choice("num_bits", (4, 8))
        scheme.choice("symmetric", (True,), None)
        return fp8_grouping(shape, tile)
    bits = scheme.size("num_bits", at_most=8)
    return Grouping(shape=shape, bits=bits, group_size=tile[1], has_zeros=not scheme.flag("symmetric", True))


def _check_stated_shape(store: TensorStore, module: str, shape: Shape) -> None:
    if f"{module}.weight_shape" in store:
        stated = store.find(f"{module}.weight_shape", (2,), INTEGERS).read().tolist()
        if stated != list(shape):
            raise damaged(module, f"its weight_shape is {stated}, but the model's settings call for {list(shape)}")


def _check_no_float_zeros(store: TensorStore, module: str) -> None:
    """FP8 and FP4 weights are symmetric, but a file may still hold their zero points."""
    name = f"{module}.weight_zero_point"
    shape = store.shape(name)
    if shape is not None:
        zeros = store.find(name, shape, (torch.float8_e4m3fn, torch.int8, torch.uint8, *FLOATS)).read()
        if zeros.float().any():
            raise damaged(module, _NOT_SYMMETRIC)


def _find_fp4(store: TensorStore, module: str, grouping: Grouping) -> Repacked:
    _check_no_float_zeros(store, module)
    if grouping.group_size == MXFP4_GROUP:
        return find_mxfp4(store, module, grouping.shape)
    return find_nvfp4(store, module, grouping.shape, "compressed-tensors")


def _find_integers(store: TensorStore, module: str, grouping: Grouping, tile: Shape, scales: StoredTensor) -> Repacked:
    num_outputs, num_inputs = grouping.shape
    if f"{module}.weight_packed" in store:
        stored = store.find(f"{module}.weight_packed", (num_outputs, None), (torch.int32,))
    else:
        stored = store.find(f"{module}.weight", grouping.shape, (torch.int8,))
    codes = _StoredCodes(module, stored, grouping.bits, num_inputs)
    return Repacked(
        module,
        grouping,
        codes=lambda rows: codes.streams(stored.read(rows)),
        scales=by_tiles(scales.read, num_outputs, tile[0]),
        zeros=_find_zeros(store, module, grouping, tile),
        has_fp16_scales=scales.dtype == torch.float16,
    )


def _find_zeros(store: TensorStore, module: str, grouping: Grouping, tile: Shape) -> RowReader | None:
    """The reader of the zero points, or None for a symmetric matrix."""
    name = f"{module}.weight_zero_point"
    if not grouping.has_zeros and name not in store:
        return None
    num_outputs, num_inputs = grouping.shape
    middle: int = 2 ** (grouping.bits - 1)
    if store.dtype(name) == torch.int32:
        count = ceil_div(num_outputs, tile[0])
        words = store.find(name, (None, ceil_div(num_inputs, tile[1])), (torch.int32,))
        packed = _StoredCodes(module, words, grouping.bits, count, axis=0)

        def read() -> Tensor:
            return unpack(packed.streams(words.read().T), grouping.bits, count).T
    else:
        signed = find_per_tile(store, name, grouping.shape, tile, (torch.int8,))

        def read() -> Tensor:
            return signed.read().int() + middle

    if grouping.has_zeros:
        return by_tiles(read, num_outputs, tile[0])
    if (read() != middle).any():
        raise damaged(module, _NOT_SYMMETRIC)
    return None


class _StoredCodes:
    """The layout of `count` codes along one axis of a tensor: as signed bytes, or packed in either of two ways.

    Releases up to 0.10 put whole codes in each word and leave the rest idle. Later ones let codes straddle words.
    """

    def __init__(self, module: str, tensor: StoredTensor, bits: int, count: int, axis: int = 1) -> None:
        self._module, self._bits, self._count = module, bits, count
        num_words = tensor.shape[axis]
        words_if_straddling = ceil_div(count * bits, 32)
        words_if_whole = ceil_div(count, 32 // bits)
        self._is_straddling = num_words == words_if_straddling
        if tensor.dtype != torch.int32:
            return
        if num_words not in (words_if_straddling, words_if_whole):
            reason = (
                f"{tensor.key} is {list(tensor.shape)}, but {count} codes of {bits} bits take {words_if_straddling}"
            )
            raise damaged(module, reason)
        layouts_differ = 32 % bits != 0 and num_words > 1
        if layouts_differ and words_if_straddling == words_if_whole:
            raise damaged(module, f"the shape of {tensor.key} does not tell which of two {bits}-bit layouts it has")

    def streams(self, values: Tensor) -> Tensor:
        """The bit streams of rows that were read from the tensor, with the codes along their last axis."""
        bits = self._bits
        if values.dtype == torch.int8:
            return pack(self._module, values.view(torch.uint8) + 2 ** (bits - 1), bits)
        if self._is_straddling:
            return as_bytes(values)
        mask = 2**bits - 1
        fields = [((values >> place * bits) & mask).to(torch.uint8) for place in range(32 // bits)]
        codes = torch.stack(fields, dim=2).flatten(1)
        return pack_codes(codes[:, : self._count], bits)
