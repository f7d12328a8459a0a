"""What the exports to integer formats share. They repack a checkpoint's codes, and never round them again."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div, pack_codes
from nybble_kernels.weights import AffineWeight, DenseWeight
from nybble_model.architecture.config import stated_dtype
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.export.dense import dense_matrix
from nybble_model.formats.dense import LazyDense, dense_tensors
from nybble_model.storage.writer import ShardWriter, staged_folder
from nybble_model.textfiles import write_json


@dataclass(frozen=True, slots=True, kw_only=True)
class IntegerScheme:
    bits: int
    group_size: int  # -1 is a whole row
    is_symmetric: bool
    is_act_order: bool  # act-order


@dataclass(frozen=True, slots=True, kw_only=True)
class IntegerMatrix:
    """A matrix with its inputs in their own order."""

    codes: Tensor  # [N, K] uint8
    scales: Tensor  # [N, G] fp16
    zeros: Tensor  # [N, G] uint8
    group_index: Tensor  # [K] int32


class IntegerExport(ABC):
    """The blocks' linear layers stay packed. The embedding and the head are written dense, as loaders expect."""

    name: ClassVar[str]
    settings_file: ClassVar[str | None] = None  # a second place for the settings

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, layout = checkpoint, checkpoint.layout
        linears = [module for layer in range(layout.spec.num_layers) for module in layout.matrices(layer)]
        found = {module: self._scheme(module) for module in linears}
        self.dense = [module for module, scheme in found.items() if scheme is None]
        self.schemes = {module: scheme for module, scheme in found.items() if scheme}
        if not self.schemes:
            raise self.refusal("the model is not quantized")
        # Most loaders refuse a short last group. Repeating the scales gives smaller groups and the same weights.
        sizes: dict[int, int] = {}
        for module, scheme in self.schemes.items():
            size = scheme.group_size
            sizes[size] = -1 if size == -1 else math.gcd(sizes.get(size, size), checkpoint.matrices[module].shape[1])
        self.schemes = {module: replace(s, group_size=sizes[s.group_size]) for module, s in self.schemes.items()}

    @abstractmethod
    def obstacle(self, scheme: IntegerScheme, shape: tuple[int, int]) -> str | None:
        """Why the format cannot hold such a matrix, if it cannot."""

    @abstractmethod
    def tensors(self, scheme: IntegerScheme, matrix: IntegerMatrix) -> dict[str, Tensor]: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    def write(self, output: Path, dtype: str | None) -> None:
        """`dtype` is that of what is not packed. By default it stays as stored, and is fp16 if it was packed."""
        checkpoint, layout = self.checkpoint, self.checkpoint.layout
        element: torch.dtype | None = getattr(torch, dtype) if dtype else None
        with staged_folder(output) as folder:
            checkpoint.verify_checksums()
            writer = ShardWriter(folder, len(layout.parts()))
            for part in layout.parts():
                vectors = {name: checkpoint.vectors[name].read() for name in layout.vectors(part)}
                tensors = {name: vector.to(element or vector.dtype) for name, vector in vectors.items()}
                for module in layout.matrices(part):
                    tensors |= self.module_tensors(module, element)
                writer.write(tensors)
            dtype = dtype or ("bfloat16" if stated_dtype(checkpoint.config) == "bfloat16" else "float16")
            if self.settings_file:
                write_json(folder / self.settings_file, self.settings())
            changes = {"quantization_config": self.settings(), "dtype": dtype, "torch_dtype": dtype}
            writer.finish(checkpoint.config | changes, checkpoint.folder)

    def refusal(self, reason: str) -> NybbleError:
        return NybbleError(
            f"This checkpoint cannot be expressed as {self.name}: {reason}.",
            f"Quantize the original model with `nybble quantize --target {self.name}`, or export with --format dense.",
        )

    def module_tensors(self, module: str, element: torch.dtype | None) -> dict[str, Tensor]:
        matrix = self.checkpoint.matrices[module]
        if scheme := self.schemes.get(module):
            fields = self.tensors(scheme, self._integers(module, scheme))
            return {f"{module}.{field}": tensor for field, tensor in fields.items()}
        stored = matrix.values.dtype if isinstance(matrix, LazyDense) else torch.float16
        assert isinstance(stored, torch.dtype)
        return dense_tensors(self.checkpoint.layout, module, dense_matrix(matrix, element or stored))

    def _scheme(self, module: str) -> IntegerScheme | None:
        matrix = self.checkpoint.matrices[module]
        weight, transform, num_inputs = matrix.read(slice(1)), matrix.transform, matrix.shape[1]
        if isinstance(weight, DenseWeight):
            return None
        if not isinstance(weight, AffineWeight):
            raise self.refusal(f"{module} has a codebook, and the format has only evenly spaced values")
        if transform and (transform.hadamard > 1 or transform.scale is not None):
            raise self.refusal(f"{module} {'rotates' if transform.hadamard > 1 else 'scales'} its inputs")
        if weight.num_inputs != num_inputs:
            raise self.refusal(f"{module} has padded groups")
        self._zeros(module, weight)
        is_whole, gather = weight.group_size >= num_inputs, transform.gather if transform else None
        # An order that leaves each input in its own group needs no mention.
        groups = torch.arange(num_inputs) // weight.group_size
        scheme = IntegerScheme(
            bits=weight.bits,
            group_size=-1 if is_whole else weight.group_size,
            is_symmetric=weight.zeros is None,
            is_act_order=gather is not None and not torch.equal(groups[gather], groups),
        )
        if obstacle := self.obstacle(scheme, matrix.shape):
            raise self.refusal(f"{module} {obstacle}")
        return scheme

    def _zeros(self, module: str, weight: AffineWeight) -> Tensor:
        if weight.zeros is None:
            return torch.full(weight.scales.shape, 2 ** (weight.bits - 1), dtype=torch.uint8)
        if not torch.equal(weight.zeros, weight.zeros.round().clamp(0, 2**weight.bits - 1)):
            raise self.refusal(f"{module} has zero points that are fractional or beyond its codes' range")
        return weight.zeros.to(torch.uint8)

    def _integers(self, module: str, scheme: IntegerScheme) -> IntegerMatrix:
        matrix = self.checkpoint.matrices[module]
        weight, num_inputs = matrix.read(), matrix.shape[1]
        assert isinstance(weight, AffineWeight)
        size = num_inputs if scheme.group_size == -1 else scheme.group_size
        groups = torch.arange(0, num_inputs, size) // weight.group_size
        codes, places = weight.unpack(), torch.arange(num_inputs)
        if matrix.transform and matrix.transform.gather is not None:
            codes = codes[:, inverse := matrix.transform.gather.argsort()]
            places = inverse if scheme.is_act_order else places
        scales, zeros = weight.scales[:, groups], self._zeros(module, weight)[:, groups]
        return IntegerMatrix(codes=codes, scales=scales, zeros=zeros, group_index=(places // size).int())


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """[n, count] uint8 -> each row as a bit stream in int32 words."""
    packed = pack_codes(codes.contiguous(), bits).clone(memory_format=torch.contiguous_format)
    return packed.view(torch.int32)[:, : ceil_div(codes.shape[1] * bits, 32)]
