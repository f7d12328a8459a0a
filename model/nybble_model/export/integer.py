"""The base of the exports to integer formats. They repack a checkpoint's codes, and never round them again."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_kernels.weights import ALL, AffineWeight, DenseWeight
from nybble_model.architecture.config import stated_dtype
from nybble_model.architecture.expert_storage import PerExpert
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.export import vllm
from nybble_model.export.dense import dense_matrix
from nybble_model.export.draft_head import head_to_keep
from nybble_model.export.experts import experts_obstacle, is_published_per_expert
from nybble_model.export.folder import config_with_dtype, write_export
from nybble_model.export.folding import Folding
from nybble_model.formats.dense import LazyDense, dense_tensors
from nybble_model.formats.stacks import per_expert_stacks
from nybble_model.storage.file_errors import writing
from nybble_model.storage.folder import EXPERTS_REFUSAL
from nybble_model.textfiles import write_json

log = logging.getLogger(__name__)

WHOLE_ROW = -1  # the group size that other tools give for one group in a row


@dataclass(frozen=True, slots=True, kw_only=True)
class IntegerScheme:
    """A matrix's quantization settings, in the terms that GPTQ, AWQ and compressed-tensors share."""

    bits: int
    group_size: int  # or WHOLE_ROW
    is_symmetric: bool
    is_act_order: bool  # whether its groups are scattered over its inputs


@dataclass(frozen=True, slots=True, kw_only=True)
class IntegerMatrix:
    """A matrix's unpacked codes, scales and zero points, with its inputs in their own order."""

    codes: Tensor  # [N, K] uint8
    scales: Tensor  # [N, G] fp16
    zeros: Tensor  # [N, G] uint8
    group_index: Tensor  # [K] int32


class IntegerExport(ABC):
    """An export in which the decoder layers' matrices stay packed. Making one refuses what the format cannot hold.

    The embedding and the head are written dense, as loaders expect. Each expert gets modules of its own.
    """

    name: ClassVar[str]
    settings_file: ClassVar[str | None] = None  # a second place for the settings

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.stacks = per_expert_stacks(checkpoint.layout)  # by module
        self._folding = Folding(checkpoint)
        self.folds_scales = bool(self._folding.folded)
        self._draft_head = head_to_keep(checkpoint)
        self.dense_prefixes: list[str] = []  # under which every module is dense
        if self._draft_head is not None and checkpoint.layout.draft_head is not None:
            self.dense_prefixes.append(checkpoint.layout.draft_head.prefix)
        self.schemes: dict[str, IntegerScheme] = {}  # by packed module
        self.dense: list[str] = []  # the other linear modules, apart from the head
        if checkpoint.spec.layer_embedding is not None:
            self.dense.append(checkpoint.spec.layer_embedding.projection)
        for layer in range(checkpoint.spec.num_layers):
            for module in checkpoint.layout.matrices(layer):
                scheme = self._scheme_of(module)
                if scheme is None:
                    self.dense.append(module)
                else:
                    self.schemes[module] = scheme
        if not self.schemes:
            raise self._refusal("the model is not quantized")
        self._shrink_groups()
        if self.stacks:
            self._unify_experts()

    @abstractmethod
    def obstacle(self, module: str, scheme: IntegerScheme) -> str | None:
        """Why the format cannot hold that matrix, if it cannot."""

    @abstractmethod
    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]:
        """The format's tensors for a matrix, by their names within its module."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The `quantization_config` of the export."""

    def vllm_obstacle(self) -> str | None:
        """Why vLLM cannot load the export, if it cannot."""
        for module, scheme in self.schemes.items():
            if scheme.bits not in vllm.WIDTHS:
                return f"{module} has {scheme.bits} bits, and it takes 4 or 8"
        # Act-order is a setting of the whole model.
        schemes = {module: replace(scheme, is_act_order=False) for module, scheme in self.schemes.items()}
        fused = vllm.uneven_fusion(dict.fromkeys(self.dense) | schemes)
        if fused is not None:
            return f"it fuses matrices into {fused}, and they are not quantized alike"
        return None

    def stored_shape(self, module: str) -> tuple[int, int]:
        """(N, K) of a module in the export. For a stack, it is that of each expert."""
        stack = self.stacks.get(module)
        return self.checkpoint.matrices[module].shape if stack is None else stack.expert_shape

    def common_group_size(self, modules: Collection[str]) -> int:
        """The largest that divides every group and every row of those packed modules."""
        group_sizes = {self.schemes[module].group_size for module in modules} - {WHOLE_ROW}
        if not group_sizes:
            return WHOLE_ROW
        row_lengths = {self.checkpoint.matrices[module].shape[1] for module in modules}
        return math.gcd(*group_sizes, *row_lengths)

    def write(self, folder: Path, dtype_name: str | None) -> dict[str, str]:
        """Write the export, and return its tensors' checksums.

        The type is that of what is not packed: by default as stored, or fp16 if it was packed.
        """
        dtype: torch.dtype | None = getattr(torch, dtype_name) if dtype_name else None
        usual_name = "bfloat16" if stated_dtype(self.checkpoint.config) == "bfloat16" else "float16"
        config = self.checkpoint.config | {"quantization_config": self.settings()}
        if self.settings_file is not None:
            with writing(folder / self.settings_file):
                write_json(folder / self.settings_file, self.settings())
        suits_transformers = is_published_per_expert(self.checkpoint.layout)
        checksums = write_export(
            self.checkpoint,
            folder,
            config_with_dtype(config, dtype_name or usual_name),
            vector=partial(self._vector, dtype=dtype),
            module_tensors=partial(self.module_tensors, dtype=dtype),
            stacks=self.stacks.values(),
            refusal=None if suits_transformers else EXPERTS_REFUSAL,
            draft_head=self._draft_head,
        )
        if not suits_transformers:
            log.warning("transformers cannot load this export: it reads this family's experts only fused and dense.")
        obstacle = self.vllm_obstacle()
        if obstacle is not None:
            remedy = f"For vLLM, quantize with --target {self.name} and --bits 4, and no --override or --group-size."
            log.warning("vLLM cannot load this export: %s. %s", obstacle, remedy)
        return checksums

    def module_tensors(self, module: str, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """The tensors of any matrix, packed or dense, by their full names."""
        if module in self.stacks:
            return self._expert_tensors(module)
        if module in self.schemes:
            return self._packed_tensors(module, ALL, module)
        matrix = self.checkpoint.matrices[module]
        stored_dtype = matrix.values.dtype if isinstance(matrix, LazyDense) else torch.float16
        assert isinstance(stored_dtype, torch.dtype)
        values = dense_matrix(matrix, dtype or stored_dtype)
        if module in self._folding.column_factors:
            values *= self._folding.column_factors[module]
        if module in self._folding.row_factors:
            values *= self._folding.row_factors[module][:, None]
        return dense_tensors(self.checkpoint.layout, module, values)

    def _expert_tensors(self, module: str) -> dict[str, Tensor]:
        stack = self.stacks[module]
        assert isinstance(stack.place, PerExpert)
        height = stack.expert_shape[0]
        tensors: dict[str, Tensor] = {}
        for expert in range(stack.num_experts):
            rows = slice(expert * height, (expert + 1) * height)
            tensors |= self._packed_tensors(module, rows, stack.place.module(expert))
        return tensors

    def _packed_tensors(self, module: str, rows: slice, exported_module: str) -> dict[str, Tensor]:
        scheme = self.schemes[module]
        fields = self.tensors(scheme, self._unpack(module, scheme, rows))
        return {f"{exported_module}.{field}": tensor for field, tensor in fields.items()}

    def _vector(self, name: str, dtype: torch.dtype | None) -> Tensor:
        vector = self._folding.vectors.get(name)
        if vector is None:
            vector = self.checkpoint.vectors[name].read()
        return vector if dtype is None else vector.to(dtype)

    def _refusal(self, reason: str) -> NybbleError:
        return NybbleError(
            f"This checkpoint cannot be expressed as {self.name}: {reason}.",
            f"Quantize the original model with `nybble quantize --target {self.name}`, or export with --format dense.",
        )

    def _scheme_of(self, module: str) -> IntegerScheme | None:
        """None for a dense matrix."""
        matrix = self.checkpoint.matrices[module]
        first_row = matrix.read(slice(1))
        transform = matrix.transform
        num_inputs = matrix.shape[1]
        if isinstance(first_row, DenseWeight):
            return None
        if first_row.format.has_superblocks:
            raise self._refusal(f"{module} has the two levels of scales of GGUF's K types")
        if not isinstance(first_row, AffineWeight):
            code = "a trellis code" if first_row.format.type == "trellis" else "a codebook"
            raise self._refusal(f"{module} has {code}, and the format has only evenly spaced values")
        if transform is not None and transform.hadamard > 1:
            raise self._refusal(f"{module} rotates its inputs")
        if transform is not None and transform.scale is not None and module not in self._folding.folded:
            raise self._refusal(f"{module} scales its inputs")
        if first_row.num_inputs != num_inputs:
            raise self._refusal(f"{module} has padded groups")
        self._integer_zeros(module, first_row)  # to refuse fractional ones before anything is written

        is_act_order = False
        if transform is not None and transform.gather is not None:
            groups = torch.arange(num_inputs) // first_row.group_size
            # An order that leaves each input in its own group needs no mention.
            is_act_order = not torch.equal(groups[transform.gather], groups)
        scheme = IntegerScheme(
            bits=first_row.bits,
            group_size=WHOLE_ROW if first_row.group_size >= num_inputs else first_row.group_size,
            is_symmetric=first_row.zeros is None,
            is_act_order=is_act_order,
        )
        obstacle = self.obstacle(module, scheme)
        if obstacle is not None:
            raise self._refusal(f"{module} {obstacle}")
        return scheme

    def _shrink_groups(self) -> None:
        """Most loaders refuse a short last group. Repeating the scales gives smaller groups and the same weights."""
        smaller = {scheme.group_size: scheme.group_size for scheme in self.schemes.values()}
        for module, scheme in self.schemes.items():
            if scheme.group_size != WHOLE_ROW:
                num_inputs = self.checkpoint.matrices[module].shape[1]
                smaller[scheme.group_size] = math.gcd(smaller[scheme.group_size], num_inputs)
        for module, scheme in self.schemes.items():
            self.schemes[module] = replace(scheme, group_size=smaller[scheme.group_size])

    def _unify_experts(self) -> None:
        """Loaders need one width for all experts, which is checked, and one group size, which changes no weight."""
        widths = {module: self.schemes[module].bits if module in self.schemes else None for module in self.stacks}
        obstacle = experts_obstacle(self.checkpoint.layout, self.name, widths)
        if obstacle is not None:
            raise self._refusal(obstacle)
        group_size = self.common_group_size(self.stacks)
        for module in self.stacks:
            self.schemes[module] = replace(self.schemes[module], group_size=group_size)

    def _integer_zeros(self, module: str, weight: AffineWeight) -> Tensor:
        if weight.zeros is None:
            return torch.full(weight.scales.shape, 2 ** (weight.bits - 1), dtype=torch.uint8)
        if not torch.equal(weight.zeros, weight.zeros.round().clamp(0, 2**weight.bits - 1)):
            raise self._refusal(f"{module} has zero points that are fractional or beyond its codes' range")
        return weight.zeros.to(torch.uint8)

    def _unpack(self, module: str, scheme: IntegerScheme, rows: slice) -> IntegerMatrix:
        matrix = self.checkpoint.matrices[module]
        weight = matrix.read(rows)
        assert isinstance(weight, AffineWeight)
        num_inputs = matrix.shape[1]
        codes = weight.unpack()
        positions = torch.arange(num_inputs)  # of each input, when they are sorted by group
        if matrix.transform is not None and matrix.transform.gather is not None:
            column_of_input = matrix.transform.gather.argsort()
            codes = codes[:, column_of_input]
            if scheme.is_act_order:
                positions = column_of_input
        group_size = num_inputs if scheme.group_size == WHOLE_ROW else scheme.group_size
        stored_groups = torch.arange(0, num_inputs, group_size) // weight.group_size  # of each exported group
        scales = weight.scales[:, stored_groups]
        if module in self._folding.row_factors:
            scales = (scales * self._folding.row_factors[module][rows, None]).half()
            if not scales.isfinite().all():
                raise self._refusal(
                    f"{module} has scales that are too large for fp16 once the next layer's are folded in"
                )
        return IntegerMatrix(
            codes=codes,
            scales=scales,
            zeros=self._integer_zeros(module, weight)[:, stored_groups],
            group_index=(positions // group_size).int(),
        )


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of [n, count] uint8 codes as a bit stream in int32 words."""
    packed = pack_codes(codes.contiguous(), bits).clone(memory_format=torch.contiguous_format)
    num_words = ceil_div(codes.shape[1] * bits, 32)
    return packed.view(torch.int32)[:, :num_words]
