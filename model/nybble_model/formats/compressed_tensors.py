"""compressed-tensors, as llm-compressor writes it.

weight_packed      int32 [N, K * bits / 32]   a bit stream along K, of signed codes plus 2 ** (bits - 1)
weight             int8 or FP8 [N, K]         in place of that, in the formats that do not pack
weight_scale       one for each group, row, block or matrix
weight_zero_point  like weight_scale, as int8 or as a bit stream down N
weight_g_idx       int32 [K]                  each input's group, with act-order
"""

from dataclasses import replace

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.fp8 import ACTIVATION_SCALES, WEIGHT_ONLY, find_blocks, find_fp8, fp8_grouping
from nybble_model.formats.grouping import Grouping, group_order, some_order
from nybble_model.formats.reader import FormatReader, Shape, matches
from nybble_model.formats.repack import Repacked, RowReader, as_bytes, by_blocks, pack, unpack
from nybble_model.storage.quantization_config import CT_FORMATS
from nybble_model.storage.tensor_store import FLOATS, INTEGERS, StoredTensor, TensorStore

_ACTIVATION_ZEROS = ("*.input_zero_point", "*.output_zero_point", "*.[qkv]_zero_point")


class CompressedTensorsReader(FormatReader):
    packed_fields = ("weight_packed", "weight_scale")

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        groups = settings.child("config_groups")
        self._weights: dict[str, Config] = {}  # by target
        for group in map(groups.child, groups.fields):
            group.choice("format", (*CT_FORMATS, "dense"), None)
            if group.fields.get("input_activations") or group.fields.get("output_activations"):
                self._leave_unquantized("activations")
            self._weights |= dict.fromkeys(group.strings("targets"), group.child("weights"))
        if settings.fields.get("kv_cache_scheme"):
            self._leave_unquantized("the KV cache")
        if not self._weights:
            settings.reject("config_groups", "it must give some targets")

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        weights = self._scheme(module)
        if weights is None:
            return None
        grouping = _grouping(weights, shape)
        is_scattered = weights.fields.get("actorder") in ("group", "dynamic", True) and not grouping.has_one_group
        return replace(grouping, order=some_order(shape[1])) if is_scattered else grouping

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.weight_packed" not in store and f"{module}.weight_scale" not in store:
            return None
        weights = self._scheme(module)
        if weights is None:
            cause = f"{module} is quantized, but config.json's quantization_config ignores it or has no group for it."
            raise NybbleError(cause, "Check that config.json and the weights come from the same model.")
        grouping, block, (n, k) = _grouping(weights, shape), _block(weights, shape), shape
        scales = find_blocks(store, f"{module}.weight_scale", shape, block)
        if f"{module}.weight_shape" in store:
            stated = store.find(f"{module}.weight_shape", (2,), INTEGERS).read().tolist()
            if stated != [n, k]:
                raise damaged(module, f"its weight_shape is {stated}, but the model's settings call for {[n, k]}")
        if f"{module}.weight_g_idx" in store or weights.fields.get("actorder") in ("group", "dynamic", True):
            group_index = store.find(f"{module}.weight_g_idx", (k,), INTEGERS).read()
            if not (group_index == -1).any():  # which means that it was never filled
                grouping = replace(grouping, order=group_order(module, group_index, grouping.group_size))
        if grouping.is_codebook:
            if grouping.order is not None:
                weights.unsupported("actorder")
            _check_no_fp8_zeros(store, module)
            return find_fp8(store, module, shape, block, scales)

        bits = grouping.bits
        if f"{module}.weight_packed" in store:
            codes = _StoredCodes(module, store.find(f"{module}.weight_packed", (n, None), (torch.int32,)), bits, k)
        else:
            codes = _StoredCodes(module, store.find(f"{module}.weight", shape, (torch.int8,)), bits, k)
        zeros = _find_zeros(store, module, grouping, block)
        return Repacked(
            module,
            grouping,
            codes=lambda rows: codes.streams(codes.tensor.read(rows)),
            scales=by_blocks(scales.read, n, block[0]),
            zeros=zeros,
            has_fp16_scales=scales.dtype == torch.float16,
        )

    def _leave_unquantized(self, what: str) -> None:
        self.note(WEIGHT_ONLY.format(what))
        self.skippable = (*ACTIVATION_SCALES, *_ACTIVATION_ZEROS)

    def _scheme(self, module: str) -> Config | None:
        """`ignore` wins. Among targets, an exact name beats a pattern, which beats a class."""
        names = self.layout.names
        kind = "Embedding" if module in (names.embedding, names.position_embedding) else "Linear"
        kind = "Conv1D" if self.layout.is_transposed(module) else kind

        def hits(targets: list[str]) -> list[str]:
            patterns = sorted(target for target in targets if target.startswith("re:") and matches(target[3:], module))
            return [target for target in (module, *patterns, kind) if target in targets]

        found = hits(list(self._weights))
        if not found or hits(self.settings.strings("ignore")) or not self._weights[found[0]].fields:
            return None
        return self._weights[found[0]]


def _block(weights: Config, shape: Shape) -> Shape:
    """The rows and columns that share a scale."""
    default = {None: "tensor", -1: "channel"}.get(weights.get("group_size", int, None), "group")
    match weights.choice("strategy", ("group", "channel", "tensor", "block"), default):
        case "group":
            return 1, weights.group_size("group_size", shape[1])
        case "channel":
            return 1, shape[1]
        case "block":
            return weights.pair("block_structure")
    return shape


def _grouping(weights: Config, shape: Shape) -> Grouping:
    block = _block(weights, shape)
    weights.choice("dynamic", (False,), None)
    if weights.choice("type", ("int", "float"), "int") == "float":
        weights.choice("num_bits", (8,))
        weights.choice("symmetric", (True,), None)
        return fp8_grouping(shape, block)
    bits = weights.size("num_bits", at_most=8)
    return Grouping(shape=shape, bits=bits, group_size=block[1], has_zeros=not weights.flag("symmetric", True))


def _check_no_fp8_zeros(store: TensorStore, module: str) -> None:
    """FP8 weights are symmetric, but a file may still hold their zero points."""
    name = f"{module}.weight_zero_point"
    shape = store.shape(name)
    if shape is not None and store.find(name, shape, (torch.float8_e4m3fn, torch.int8, *FLOATS)).read().float().any():
        raise damaged(module, "the settings say that it is symmetric, but it has zero points")


def _find_zeros(store: TensorStore, module: str, grouping: Grouping, block: Shape) -> RowReader | None:
    name, (n, k), bits = f"{module}.weight_zero_point", grouping.shape, grouping.bits
    if not grouping.has_zeros and name not in store:
        return None
    if store.dtype(name) == torch.int32:
        count = ceil_div(n, block[0])
        words = store.find(name, (None, ceil_div(k, block[1])), (torch.int32,))
        packed = _StoredCodes(module, words, bits, count, axis=0)

        def read() -> Tensor:
            return unpack(packed.streams(words.read().T), bits, count).T
    else:
        signed = find_blocks(store, name, grouping.shape, block, torch.int8)

        def read() -> Tensor:
            return signed.read().int() + (1 << bits - 1)

    if grouping.has_zeros:
        return by_blocks(read, n, block[0])
    if (read() != 2 ** (bits - 1)).any():
        raise damaged(module, "the settings say that it is symmetric, but it has zero points")
    return None


class _StoredCodes:
    """`count` codes along one axis of a tensor: as signed bytes, or packed in either of two ways.

    Releases up to 0.10 put whole codes in each word and leave the rest idle. Later ones let codes straddle words.
    """

    def __init__(self, module: str, tensor: StoredTensor, bits: int, count: int, axis: int = 1) -> None:
        self.tensor, self._module, self._bits, self._count = tensor, module, bits, count
        num_words, dense, whole = tensor.shape[axis], ceil_div(count * bits, 32), ceil_div(count, 32 // bits)
        self._is_dense = num_words == dense
        if tensor.dtype == torch.int32 and num_words not in (dense, whole):
            raise damaged(
                module, f"{tensor.key} is {list(tensor.shape)}, but {count} codes of {bits} bits take {dense}"
            )
        if tensor.dtype == torch.int32 and dense == whole > 1 and 32 % bits:
            raise damaged(module, f"the shape of {tensor.key} does not tell which of two {bits}-bit layouts it has")

    def streams(self, values: Tensor) -> Tensor:
        bits = self._bits
        if values.dtype == torch.int8:
            return pack(self._module, values.view(torch.uint8) + 2 ** (bits - 1), bits)
        if self._is_dense:
            return as_bytes(values)
        fields = [(values >> shift & 2**bits - 1).to(torch.uint8) for shift in range(0, 32 // bits * bits, bits)]
        return pack_codes(torch.stack(fields, dim=2).flatten(1)[:, : self._count], bits)
