"""Reads GPTQ checkpoints, as AutoGPTQ and GPTQModel write them.

qweight  int32 [K * bits / 32, N]   a bit stream down K
qzeros   int32 [G, N * bits / 32]   a bit stream along N; version 1 stores each zero less one
scales   [G, N]
g_idx    int32 [K]                  each input's group
"""

import json
import math
import re

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_kernels.weights import ALL
from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.grouping import Grouping, group_order, some_order
from nybble_model.formats.reader import FormatReader, Shape, matches
from nybble_model.formats.repack import Repacked, RowReader, as_bytes, transposed, unpack
from nybble_model.storage.tensor_store import INTEGERS, StoredTensor, TensorStore

WIDTHS = (2, 3, 4, 8)


class GptqReader(FormatReader):
    """The reader for `quant_method: gptq`."""

    packed_fields = ("qweight",)

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        if not self._is_chosen(module) or self._is_excluded(module):
            return None
        settings = self._settings_of(module)
        num_inputs = shape[1]
        group_size = settings.group_size("group_size", num_inputs)
        is_act_order = settings.flag("desc_act", False) and not settings.flag("static_groups", False)
        return Grouping(
            shape=shape,
            bits=settings.choice("bits", WIDTHS),
            group_size=group_size,
            has_zeros=not settings.flag("sym", True),
            order=some_order(num_inputs) if is_act_order and group_size < num_inputs else None,
        )

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.qweight" not in store:
            if f"{module}.B" in store:
                cause = f"{module} is in Marlin's layout, which nybble does not read."
                raise NybbleError(cause, "Use the plain GPTQ copy of the model.")
            return None
        settings = self._settings_of(module)
        num_outputs, num_inputs = shape
        bits = settings.choice("bits", WIDTHS)
        group_size = settings.group_size("group_size", num_inputs)
        num_groups = ceil_div(num_inputs, group_size)
        codes = store.find(f"{module}.qweight", (ceil_div(num_inputs * bits, 32), num_outputs), (torch.int32,))
        scales = store.find(f"{module}.scales", (num_groups, num_outputs))
        zero_words = store.find(f"{module}.qzeros", (num_groups, ceil_div(num_outputs * bits, 32)), (torch.int32,))
        order = None
        if f"{module}.g_idx" in store:  # desc_act has different defaults in different tools, so it is no guide
            group_index = store.find(f"{module}.g_idx", (num_inputs,), INTEGERS).read()
            order = group_order(module, group_index, group_size)
        version = self._version(store)
        zeros = self._zeros(module, zero_words, num_outputs, bits, version, is_symmetric=settings.flag("sym", True))
        return Repacked(
            module,
            Grouping(shape=shape, bits=bits, group_size=group_size, has_zeros=zeros is not None, order=order),
            codes=lambda rows: as_bytes(codes.read(ALL, rows).T),
            scales=transposed(scales),
            zeros=zeros,
            has_fp16_scales=scales.dtype == torch.float16,
        )

    def _is_chosen(self, module: str) -> bool:
        """Whether the settings ask for the module to be quantized, before their `dynamic` rules."""
        if module == self.layout.names.head:
            return self.settings.flag("lm_head", False)
        chosen: list[str] = []
        for step in self.settings.get("modules_in_block_to_quantize", list, []):
            chosen += map(str, step if isinstance(step, list) else [step])
        return self.is_converted(module) and (not chosen or module.endswith(tuple(chosen)))

    def _is_excluded(self, module: str) -> bool:
        rules = self.settings.child("dynamic").fields
        return any(rule.startswith("-:") and matches(rule.removeprefix("-:"), module) for rule in rules)

    def _settings_of(self, module: str) -> Config:
        """The settings, with the first of GPTQModel's `dynamic` overrides that matches the module."""
        rules = self.settings.child("dynamic")
        for rule in rules.fields:
            if not rule.startswith("-:") and matches(rule.removeprefix("+:"), module):
                return Config({**self.settings.fields, **rules.child(rule).fields}, f"The dynamic rule {rule!r}")
        return self.settings

    def _version(self, store: TensorStore) -> int:
        """The version of the zero points, which the settings and the weight file's header may both give."""
        stated = self.settings.get("checkpoint_format", str, None)
        in_header = store.metadata.get("gptq_checkpoint_format", stated)
        allowed = (stated,) if stated else (None, "gptq", "gptq_v2")
        if in_header not in allowed:
            raise NybbleError(
                f"The weight file's header gives its format as {in_header!r}, but the settings {stated or 'gptq'!r}.",
                "Check that the settings and the weights come from the same model.",
            )
        return 2 if in_header == "gptq_v2" else 1

    def _zeros(
        self, module: str, words: StoredTensor, num_outputs: int, bits: int, version: int, *, is_symmetric: bool
    ) -> RowReader | None:
        """The reader of the zero points, or None if every one is the middle code."""
        stored = as_bytes(words.read())
        offset = 1 if version == 1 else 0  # what to add to a stored zero
        middle = 2 ** (bits - 1)
        largest: int = 2**bits - 1
        if _all_are(stored, middle - offset, num_outputs, bits):
            return None
        if is_symmetric:
            if version == 1 and _all_are(stored, middle, num_outputs, bits):
                self.note(
                    "The settings say GPTQ version 1, but these symmetric zeros are version 2's, and are read so."
                )
                return None
            if version == 2 and _all_are(stored, middle - 1, num_outputs, bits):
                raise damaged(module, "the settings say symmetric gptq_v2, but its zeros are those of version 1")
            self.note("The settings say that the weights are symmetric, but they have zero points, which are used.")

        # A zero of 0 does not fit version 1. GPTQModel lets it borrow from its neighbour, which can be undone.
        has_borrowed = version == 1 and bits != 3 and self._is_by_gptqmodel()
        if version == 1 and not self._is_by_gptqmodel() and (unpack(stored, bits, num_outputs) == largest).any():
            self.note(
                "Some zero points were 0, which version 1 of the GPTQ format cannot hold. The tool that wrote them may "
                "have overwritten their neighbours, so the model may be worse than its author measured."
            )

        def read(rows: slice) -> Tensor:
            if has_borrowed:
                one_in_each_field = sum(1 << shift for shift in range(0, 32, bits))
                repaid = (words.read().long() + one_in_each_field).int()
                return unpack(as_bytes(repaid), bits, num_outputs)[:, rows].T
            zeros = unpack(as_bytes(words.read()), bits, num_outputs)[:, rows]
            return ((zeros + offset) & largest).T

        return read

    def _is_by_gptqmodel(self) -> bool:
        """Whether GPTQModel 0.9 or later wrote the checkpoint."""
        quantizers = str(self.settings.child("meta").fields.get("quantizer"))
        found = re.search(r"gptqmodel:([0-9]{1,9})\.([0-9]{1,9})", quantizers)
        return found is not None and (int(found[1]), int(found[2])) >= (0, 9)


def suggest_settings(store: TensorStore, module: str, shape: Shape) -> str | None:
    """The JSON of a quantize_config.json under which a module's tensors would be GPTQ's, if there is one."""
    num_outputs, num_inputs = shape
    codes_shape = store.shape(f"{module}.qweight") or ()
    scales_shape = store.shape(f"{module}.scales") or ()
    if codes_shape[1:] != (num_outputs,) or scales_shape[1:] != (num_outputs,) or scales_shape[0] == 0:
        return None
    num_words, num_groups = codes_shape[0], scales_shape[0]
    group_size = -1 if num_groups == 1 else 2 ** math.ceil(math.log2(num_inputs / num_groups))
    return json.dumps({"bits": 32 * num_words // num_inputs, "group_size": group_size})


def _all_are(streams: Tensor, value: int, count: int, bits: int) -> bool:
    """Whether the first `count` codes of every bit stream have that value."""
    if count % 8:
        return bool((unpack(streams, bits, count) == value).all())
    pattern = pack_codes(torch.full((1, count), value, dtype=torch.uint8), bits)  # far quicker than unpacking
    nbytes = count * bits // 8
    return bool((streams[:, :nbytes] == pattern[:, :nbytes]).all())
