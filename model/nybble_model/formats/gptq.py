"""GPTQ, as AutoGPTQ and GPTQModel write it.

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
from nybble_model.architecture.config import Config
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.grouping import Grouping, group_order, some_order
from nybble_model.formats.reader import FormatReader, Shape, matches
from nybble_model.formats.repack import Repacked, RowReader, as_bytes, transposed, unpack
from nybble_model.storage.tensor_store import INTEGERS, StoredTensor, TensorStore

WIDTHS = (2, 3, 4, 8)


class GptqReader(FormatReader):
    packed_fields = ("qweight",)

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        settings = self.settings
        if module == self.layout.names.head:
            is_packed = settings.flag("lm_head", False)
        else:
            chosen = settings.get("modules_in_block_to_quantize", list, [])
            names = [str(name) for step in chosen for name in (step if isinstance(step, list) else [step])]
            is_packed = self.is_converted(module) and (not names or module.endswith(tuple(names)))
        rules = settings.child("dynamic").fields
        if not is_packed or any(rule.startswith("-:") and matches(rule[2:], module) for rule in rules):
            return None
        own = self._settings_of(module)
        group_size = own.group_size("group_size", shape[1])
        is_scattered = own.flag("desc_act", False) and not own.flag("static_groups", False) and group_size < shape[1]
        return Grouping(
            shape=shape,
            bits=own.choice("bits", WIDTHS),
            group_size=group_size,
            has_zeros=not own.flag("sym", True),
            order=some_order(shape[1]) if is_scattered else None,
        )

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.qweight" not in store:
            if f"{module}.B" in store:
                cause = f"{module} is in Marlin's layout, which nybble does not read."
                raise NybbleError(cause, "Use the plain GPTQ copy of the model.")
            return None
        own, (n, k) = self._settings_of(module), shape
        bits, group_size = own.choice("bits", WIDTHS), own.group_size("group_size", k)
        num_groups = ceil_div(k, group_size)
        codes = store.find(f"{module}.qweight", (ceil_div(k * bits, 32), n), (torch.int32,))
        scales = store.find(f"{module}.scales", (num_groups, n))
        words = store.find(f"{module}.qzeros", (num_groups, ceil_div(n * bits, 32)), (torch.int32,))
        order = None
        if f"{module}.g_idx" in store:  # desc_act has different defaults in different tools, so it is no guide
            order = group_order(module, store.find(f"{module}.g_idx", (k,), INTEGERS).read(), group_size)
        zeros = self._zeros(module, words, n, bits, self._version(store), is_symmetric=own.flag("sym", True))
        return Repacked(
            module,
            Grouping(shape=shape, bits=bits, group_size=group_size, has_zeros=zeros is not None, order=order),
            codes=lambda rows: as_bytes(transposed(codes)(rows)),
            scales=transposed(scales),
            zeros=zeros,
            has_fp16_scales=scales.dtype == torch.float16,
        )

    def _settings_of(self, module: str) -> Config:
        """With the first of GPTQModel's `dynamic` overrides that matches."""
        rules = self.settings.child("dynamic")
        for rule in rules.fields:
            if not rule.startswith("-:") and matches(rule.removeprefix("+:"), module):
                return Config({**self.settings.fields, **rules.child(rule).fields}, f"The dynamic rule {rule!r}")
        return self.settings

    def _version(self, store: TensorStore) -> int:
        stated = self.settings.get("checkpoint_format", str, None)
        in_header = store.metadata.get("gptq_checkpoint_format", stated)
        if in_header not in ((stated,) if stated else (None, "gptq", "gptq_v2")):
            cause = (
                f"The weight file's header gives its format as {in_header!r}, but the settings {stated or 'gptq'!r}."
            )
            raise NybbleError(cause, "Check that the settings and the weights come from the same model.")
        return 2 if in_header == "gptq_v2" else 1

    def _zeros(
        self, module: str, words: StoredTensor, n: int, bits: int, version: int, *, is_symmetric: bool
    ) -> RowReader | None:
        """None if every zero is the middle code."""
        stored, middle = as_bytes(words.read()), 2 ** (bits - 1)
        if _all_are(stored, middle - (version == 1), n, bits):
            return None
        if is_symmetric and version == 1 and _all_are(stored, middle, n, bits):
            self.note("The settings say GPTQ version 1, but these symmetric zeros are version 2's, and are read so.")
            return None
        if is_symmetric and version == 2 and _all_are(stored, middle - 1, n, bits):
            raise damaged(module, "the settings say symmetric gptq_v2, but its zeros are those of version 1")
        if is_symmetric:
            self.note("The settings say that the weights are symmetric, but they have zero points, which are used.")

        # A zero of 0 does not fit version 1. GPTQModel lets it borrow from its neighbour, which can be undone.
        has_borrowed = version == 1 and bits != 3 and self._is_by_gptqmodel()
        largest = (1 << bits) - 1
        if version == 1 and not self._is_by_gptqmodel() and (unpack(stored, bits, n) == largest).any():
            self.note(
                "Some zero points were 0, which version 1 of the GPTQ format cannot hold. The tool that wrote them may "
                "have overwritten their neighbours, so the model may be worse than its author measured."
            )

        def read(rows: slice) -> Tensor:
            if has_borrowed:
                ones = sum(1 << shift for shift in range(0, 32, bits))
                return unpack(as_bytes((words.read().long() + ones).int()), bits, n)[:, rows].T
            return ((unpack(as_bytes(words.read()), bits, n)[:, rows] + int(version == 1)) & largest).T

        return read

    def _is_by_gptqmodel(self) -> bool:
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
    if count % 8:
        return bool((unpack(streams, bits, count) == value).all())
    pattern = pack_codes(torch.full((1, count), value, dtype=torch.uint8), bits)  # far quicker than unpacking
    return bool((streams[:, : count * bits // 8] == pattern[:, : count * bits // 8]).all())
