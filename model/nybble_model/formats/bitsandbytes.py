"""Reads bitsandbytes checkpoints: NF4 and FP4, and the int8 weights of `load_in_8bit`.

weight            bytes of two codes each, the earlier in the high half, over the flattened matrix
weight.quant_map  [16] the codebook
weight.absmax     a scale for each `blocksize` weights of the flattened matrix; under double quantization, a code for it
weight.quant_state.bitsandbytes__nf4 (or __fp4)   the module's own settings, as JSON
"""

import json
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_model.architecture.config import Config
from nybble_model.errors import damaged
from nybble_model.formats.fp8 import WEIGHT_ONLY
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, flat_groups, unpack
from nybble_model.storage.tensor_store import FLOATS, INTEGERS, StoredTensor, TensorStore

_USUAL_BLOCKSIZE = 64  # config.json does not record it
_MAX_STATE_BYTES = 1 << 16


class BitsandbytesReader(FormatReader):
    """The reader for `quant_method: bitsandbytes`."""

    packed_fields = ("weight.absmax", "SCB")

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        skipped = self.settings.strings("llm_int8_skip_modules")
        # The head is on the default list of skipped modules, which a list of the user's replaces.
        is_packed_head = module == self.layout.names.head and len(skipped) > 0 and module not in skipped
        if not is_packed_head and not self.is_converted(module, skipped):
            return None
        if self.settings.flag("load_in_8bit", False):
            return _int8_grouping(shape)
        return _4bit_grouping(shape, _USUAL_BLOCKSIZE)

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.SCB" in store:
            self.note(WEIGHT_ONLY.format("activations"))
            return _find_int8(store, module, shape)
        quant_type = "nf4" if _state_name(module, "nf4") in store else "fp4"
        if f"{module}.weight.absmax" in store or _state_name(module, quant_type) in store:
            return _find_4bit(store, module, shape, quant_type)
        return None


def _int8_grouping(shape: Shape) -> Grouping:
    return Grouping(shape=shape, bits=8, group_size=shape[1])


def _4bit_grouping(shape: Shape, blocksize: int) -> Grouping:
    return Grouping(shape=shape, bits=4, group_size=math.gcd(shape[1], blocksize), is_codebook=True)


def _find_int8(store: TensorStore, module: str, shape: Shape) -> Repacked:
    values = store.find(f"{module}.weight", shape, (torch.int8,))
    row_maxima = store.find(f"{module}.SCB", shape[:1])
    if f"{module}.weight_format" in store:
        gpu_layout = store.find(f"{module}.weight_format", (), (torch.uint8, *INTEGERS)).read().item()
        if gpu_layout != 0:
            Config({"weight_format": gpu_layout}, f"The layer {module}").unsupported("weight_format")
    return Repacked(
        module,
        _int8_grouping(shape),
        codes=lambda rows: values.read(rows).view(torch.uint8) ^ 128,  # flipping the sign bit adds 128
        scales=lambda rows: row_maxima.read(rows).float()[:, None] / 127,
    )


def _find_4bit(store: TensorStore, module: str, shape: Shape, quant_type: str) -> Repacked:
    name = f"{module}.weight"
    num_weights = math.prod(shape)
    state = _read_state(store, module, quant_type)
    if state.fields.get("shape") != list(shape):
        state.reject("shape", f"the model's settings call for {list(shape)}")
    blocksize = state.size("blocksize")

    dtype = store.dtype(name)  # for the sake of sharded training, the bytes may be labelled as anything
    if not isinstance(dtype, torch.dtype) or dtype not in (*FLOATS, torch.int8):
        dtype = torch.uint8
    packed = store.find(name, (ceil_div(num_weights, 2 * dtype.itemsize), 1), (dtype,))
    read_scales = _find_scales(store, name, state, ceil_div(num_weights, blocksize))
    return Repacked(
        module,
        _4bit_grouping(shape, blocksize),
        codes=lambda rows: _read_codes(packed, shape, rows),
        scales=flat_groups(read_scales, shape, blocksize),
        table=store.find(f"{name}.quant_map", (16,)).read()[:, None],
    )


def _read_codes(packed: StoredTensor, shape: Shape, rows: slice) -> Tensor:
    """The bit streams of some rows."""
    num_outputs, num_inputs = shape
    flat = packed.read().view(torch.uint8).flatten()
    if num_inputs % 2 == 0:  # every row starts on a byte
        by_row = flat[: num_outputs * num_inputs // 2].view(num_outputs, -1)
        return _swap_nibbles(by_row[rows])
    codes = unpack(_swap_nibbles(flat)[None], 4, num_outputs * num_inputs)
    return pack_codes(codes.view(shape)[rows], 4)


def _swap_nibbles(raw_bytes: Tensor) -> Tensor:
    return raw_bytes >> 4 | raw_bytes << 4


def _state_name(module: str, quant_type: str) -> str:
    return f"{module}.weight.quant_state.bitsandbytes__{quant_type}"


def _read_state(store: TensorStore, module: str, quant_type: str) -> Config:
    text = store.find(_state_name(module, quant_type), (None,), (torch.uint8,))
    try:
        fields = json.loads(text.read(slice(_MAX_STATE_BYTES)).numpy().tobytes())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise damaged(module, "its quant_state is not a JSON object")
    state = Config(fields, f"The quant_state of {module}")
    state.choice("quant_type", (quant_type,))
    return state


def _find_scales(store: TensorStore, name: str, state: Config, num_scales: int) -> Callable[[], Tensor]:
    """A function that reads all of a matrix's scales, and undoes their double quantization."""
    if "nested_blocksize" not in state.fields:
        return store.find(f"{name}.absmax", (num_scales,)).read
    blocksize = state.size("nested_blocksize")
    offset = state.get("nested_offset", float, None)
    if offset is None or not abs(offset) < 1e38:
        state.reject("nested_offset", "it must be a number")
    codes = store.find(f"{name}.absmax", (num_scales,), (torch.uint8,))
    table = store.find(f"{name}.nested_quant_map", (256,))
    outer_scales = store.find(f"{name}.nested_absmax", (ceil_div(num_scales, blocksize),))

    def read() -> Tensor:
        entries = table.read().float()[codes.read().int()]
        factors = outer_scales.read().float()[torch.arange(num_scales) // blocksize]
        return entries * factors + offset

    return read
