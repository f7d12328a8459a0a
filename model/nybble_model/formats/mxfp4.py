"""Reads gpt-oss's MXFP4 experts. Everything else in such a model is dense.

gate_up_proj_blocks  uint8 [E, 2 * I, H / 32, 16]   rows are outputs, unlike those of the dense tensor
gate_up_proj_scales  uint8 [E, 2 * I, H / 32]       fp4.py gives the meaning of both; down_proj is alike
"""

from fnmatch import fnmatchcase

import torch

from nybble_kernels.packing import ceil_div
from nybble_model.architecture.expert_storage import Fused
from nybble_model.architecture.experts import Stack
from nybble_model.formats.fp4 import MXFP4_GROUP, fp4_grouping, fp4_matrix
from nybble_model.formats.fp8 import E8M0, scale_values
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.packed_stacks import fused_rows
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked
from nybble_model.storage.tensor_store import TensorStore


class Mxfp4Reader(FormatReader):
    """The reader for `quant_method: mxfp4`. compressed-tensors has MXFP4 weights too."""

    packed_fields = ()

    def expect(self, module: str, shape: Shape) -> None:
        return None

    def expect_experts(self, stack: Stack) -> Grouping | None:
        skipped = self.settings.strings("modules_to_not_convert")
        if any(fnmatchcase(f"{stack.module}.", f"{pattern}.*") for pattern in skipped):
            return None
        return fp4_grouping(stack.shape, MXFP4_GROUP)

    def find(self, store: TensorStore, module: str, shape: Shape) -> None:
        return None

    def find_fused(self, store: TensorStore, stack: Stack, place: Fused) -> Repacked:
        width, num_inputs = stack.expert_shape
        groups = stack.num_experts, place.num_projections * width, ceil_div(num_inputs, MXFP4_GROUP)
        blocks = store.find(f"{place.tensor}_blocks", (*groups, MXFP4_GROUP // 2), (torch.uint8,))
        exponents = store.find(f"{place.tensor}_scales", groups, E8M0)
        return fp4_matrix(
            stack.module,
            fp4_grouping(stack.shape, MXFP4_GROUP),
            codes=fused_rows(stack, place, blocks, decode=lambda values: values.flatten(1)),
            scales=fused_rows(stack, place, exponents, decode=scale_values),
            num_experts=stack.num_experts,
        )
