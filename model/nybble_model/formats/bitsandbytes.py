"""bitsandbytes: NF4 and FP4, and the int8 weights of `load_in_8bit`.

weight            bytes of two codes each, the earlier in the high half, over the flattened matrix
weight.quant_map  [16] the codebook
weight.absmax     a scale for each block of the flattened matrix; under double quantization, a code for it
weight.quant_state.bitsandbytes__nf4 (or __fp4)   the module's own settings, as JSON
"""

import json
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes, unpack_codes
from nybble_model.architecture.config import Config
from nybble_model.errors import damaged
from nybble_model.formats.fp8 import WEIGHT_ONLY
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked, flat_groups
from nybble_model.storage.tensor_store import FLOATS, INTEGERS, TensorStore

_USUAL_BLOCK = 64  # config.json does not record it


class BitsandbytesReader(FormatReader):
    packed_fields = ("weight.absmax", "SCB")

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        skipped, names = self.settings.strings("llm_int8_skip_modules"), self.layout.names
        # The head is on the default list of skipped modules, which a list of the user's replaces.
        is_packed_head = module == names.head and skipped and module not in skipped
        if not is_packed_head and not self.is_converted(module, skipped):
            return None
        if self.settings.flag("load_in_8bit", False):
            return Grouping(shape=shape, bits=8, group_size=shape[1])
        return _grouping(shape, _USUAL_BLOCK)

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        name, (n, k) = f"{module}.weight", shape
        if f"{module}.SCB" in store:
            return self._find_int8(store, module, shape)
        kind = "nf4" if f"{name}.quant_state.bitsandbytes__nf4" in store else "fp4"
        if f"{name}.absmax" not in store and f"{name}.quant_state.bitsandbytes__{kind}" not in store:
            return None
        state = _read_state(store, module, kind)
        if state.fields.get("shape") != [n, k]:
            state.reject("shape", f"the model's settings call for {[n, k]}")
        block = state.size("blocksize")

        dtype = store.dtype(name)  # for the sake of sharded training, the bytes may be labelled as anything
        dtype = dtype if isinstance(dtype, torch.dtype) and dtype in (*FLOATS, torch.int8) else torch.uint8
        packed = store.find(name, (ceil_div(n * k, 2 * dtype.itemsize), 1), (dtype,))

        def codes(rows: slice) -> Tensor:
            octets = packed.read().view(torch.uint8).view(1, -1)
            if k % 2 == 0:
                octets = octets[0, : n * k // 2].view(n, -1)[rows]
            octets = octets >> 4 | octets << 4
            if k % 2 == 0:
                return octets
            padded = torch.nn.functional.pad(octets, (0, -octets.shape[1] % 4))
            return pack_codes(unpack_codes(padded, 4, n * k).view(n, k)[rows], 4)

        return Repacked(
            module,
            _grouping(shape, block),
            codes=codes,
            scales=flat_groups(_find_scales(store, name, state, ceil_div(n * k, block)), shape, block),
            table=store.find(f"{name}.quant_map", (16,)).read()[:, None],
        )

    def _find_int8(self, store: TensorStore, module: str, shape: Shape) -> Repacked:
        self.note(WEIGHT_ONLY.format("activations"))
        values = store.find(f"{module}.weight", shape, (torch.int8,))
        largest = store.find(f"{module}.SCB", shape[:1])
        label = f"{module}.weight_format"
        if label in store and (layout := store.find(label, (), (torch.uint8, *INTEGERS)).read().item()):
            Config({"weight_format": layout}, f"The layer {module}").unsupported("weight_format")
        return Repacked(
            module,
            Grouping(shape=shape, bits=8, group_size=shape[1]),
            codes=lambda rows: values.read(rows).view(torch.uint8) ^ 128,
            scales=lambda rows: largest.read(rows).float()[:, None] / 127,
        )


def _grouping(shape: Shape, block: int) -> Grouping:
    return Grouping(shape=shape, bits=4, group_size=math.gcd(shape[1], block), is_codebook=True)


def _read_state(store: TensorStore, module: str, kind: str) -> Config:
    text = store.find(f"{module}.weight.quant_state.bitsandbytes__{kind}", (None,), (torch.uint8,))
    try:
        fields = json.loads(text.read(slice(1 << 16)).numpy().tobytes())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise damaged(module, "its quant_state is not a JSON object")
    state = Config(fields, f"The quant_state of {module}")
    state.choice("quant_type", (kind,))
    return state


def _find_scales(store: TensorStore, name: str, state: Config, num_blocks: int) -> Callable[[], Tensor]:
    if "nested_blocksize" not in state.fields:
        return store.find(f"{name}.absmax", (num_blocks,)).read
    size, offset = state.size("nested_blocksize"), state.get("nested_offset", float, None)
    if offset is None or not abs(offset) < 1e38:
        state.reject("nested_offset", "it must be a number")
    codes = store.find(f"{name}.absmax", (num_blocks,), (torch.uint8,))
    table = store.find(f"{name}.nested_quant_map", (256,))
    scales = store.find(f"{name}.nested_absmax", (ceil_div(num_blocks, size),))
    return lambda: (
        table.read().float()[codes.read().int()] * scales.read().float()[torch.arange(num_blocks) // size] + offset
    )
