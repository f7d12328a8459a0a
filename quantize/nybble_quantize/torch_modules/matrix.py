"""A packed weight matrix inside a torch model, repacked for the kernels of the device that it is on."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from nybble_kernels.backend import Backend
from nybble_kernels.packing import pack_codes, row_chunks
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import DenseWeight, PackedWeight, TrellisWeight
from nybble_model.backends import cpu_backend, triton_backend
from nybble_model.errors import NybbleError
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.lazy import fold, folding_steps
from nybble_model.formats.nybble import store_packed
from nybble_model.host import release_freed_memory, usable_cpus
from nybble_model.storage.manifest import MatrixRecord
from nybble_quantize.torch_modules.codes import recover_codes

_repacking = threading.Lock()  # several threads may bring a layer its first input


@dataclass(frozen=True, slots=True)
class _LoadedWeight:
    """A weight as one back end has repacked it, with its transform on that back end's device."""

    backend: Backend[Any]
    weight: Any
    transform: InputTransform | None


def _backend_for(like: Tensor, int8: bool) -> Backend[Any]:
    """The back end for activations of this tensor's device and type."""
    return _backend(like.device, like.is_cuda and like.dtype == torch.bfloat16, int8)


@cache
def _backend(device: torch.device, is_bfloat16: bool, int8: bool) -> Backend[Any]:
    if device.type == "cpu":
        return cpu_backend(min(usable_cpus(), torch.get_num_threads()), torch.float16, int8)
    if device.type != "cuda":
        raise NybbleError(f"nybble has no kernels for the device {device}.", "Move the model to cpu or cuda.")
    return triton_backend(device, torch.bfloat16 if is_bfloat16 else torch.float16, int8=False)


class PackedMatrix(nn.Module):
    """The weight of a packed layer, or of several tied ones.

    Its buffers are the tensors that hold it now, so that torch's users can count its memory. They are in no state
    dict, and `.to()` never converts them: it repacks the weight for its new device.
    """

    def __init__(self, packed: InMemoryWeight, num_inputs: int, like: Tensor, *, int8: bool) -> None:
        """`like` has the type and device of the weight that this replaces. With `int8`, a CPU rounds activations."""
        super().__init__()
        self.shape = packed.shape[0], num_inputs
        self._int8 = int8
        self._like = like.new_empty(0)
        self.set_weight(packed)

    @property
    def record(self) -> MatrixRecord:
        """The weight's format and transform, as a manifest records them."""
        record, _ = store_packed("", self._packed.weight, self._packed.transform)
        return record

    def set_weight(self, packed: InMemoryWeight) -> None:
        """Take a weight in a checkpoint's layout. It is repacked when it is next used."""
        self._packed = packed
        self._loaded: _LoadedWeight | None = None
        self._list_buffers()

    def packed_weight(self) -> InMemoryWeight:
        """The weight in a checkpoint's layout. A CPU keeps only the kernels' copy of the codes, so it is read back."""
        weight = self._packed.weight
        assert not isinstance(weight, DenseWeight)
        if not weight.codes.is_meta:
            return self._packed
        codes = [self._stored_codes(weight, rows) for rows in row_chunks(weight.shape)]
        return replace(self._packed, weight=replace(weight, codes=torch.cat(codes)))

    def move_to_gpu(self) -> None:
        """Repack the weight now if it belongs on a GPU. A CPU waits for an input, since `.to()` may come first."""
        if self._like.is_cuda:
            self._load_for(self._like)

    def multiply(self, x: Tensor) -> Tensor:
        """[..., K] -> [..., N], on the device of `x` and in its type, without a gradient."""
        loaded = self._load_for(x)
        backend = loaded.backend
        rows = x.reshape(-1, self.shape[1]).to(backend.dtype).contiguous()
        if loaded.transform is not None:
            rows = backend.prepare(rows, loaded.transform)
        y = backend.linear(rows, loaded.weight).to(x.dtype).contiguous()
        return y.view(*x.shape[:-1], self.shape[0])

    def look_up(self, ids: Tensor) -> Tensor:
        """[...] -> [..., K]: rows of the matrix, in the model's type."""
        loaded = self._loaded or self._load_for(self._like)  # a tied head may have chosen the type
        backend = loaded.backend
        rows = backend.embed(ids.reshape(-1).to(backend.device, torch.int32).contiguous(), loaded.weight)
        for step in folding_steps(loaded.transform):  # the table holds transformed rows
            rows = backend.prepare(rows, step)
        return rows.to(self._like).contiguous().view(*ids.shape, self.shape[1])

    def dense(self) -> Tensor:
        """A dense copy [N, K], with the model's type and device."""
        weight = self._packed.weight
        assert not isinstance(weight, DenseWeight)
        dense = self._like.new_empty(self.shape)
        for rows in row_chunks(weight.shape):
            values = (
                self._stored_rows(rows) if weight.codes.is_meta else weight.rows(rows).to(dense.device).dequantize()
            )
            dense[rows] = fold(values, self._packed.transform, self.shape[1])
        return dense

    def extra_repr(self) -> str:
        record = self.record
        return f"{record.type}, bits={record.bits / record.weights_per_code:g}, group_size={record.group_size}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packed": self.packed_weight(), "_loaded": None, "_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._list_buffers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `.to()`, `.cuda()` and `.half()` call."""
        earlier_device = self._like.device
        self._like = fn(self._like)
        if self._like.device != earlier_device:
            self.set_weight(self.packed_weight())  # which frees the copy on that device
        self.move_to_gpu()
        return self

    def _load_for(self, like: Tensor) -> _LoadedWeight:
        """The weight on the back end that suits such activations. It is repacked only when that changes."""
        backend = _backend_for(like, self._int8)
        with _repacking:
            if self._loaded is not None and self._loaded.backend is backend:
                return self._loaded
            loaded = self._repack(backend)
        release_freed_memory()
        return loaded

    def _repack(self, backend: Backend[Any]) -> _LoadedWeight:
        self.set_weight(self.packed_weight())
        weight, transform = self._packed.weight, self._packed.transform
        assert not isinstance(weight, DenseWeight)
        on_device = None if transform is None else transform.to(backend.device)
        self._loaded = _LoadedWeight(backend, backend.load(weight), on_device)
        # Host memory would hold the codes twice. A GPU rounds the scales, so its copy cannot stand in for the host's.
        if backend.dtype == torch.float32:
            self._packed = InMemoryWeight(replace(weight, codes=weight.codes.to("meta")), transform)
        self._list_buffers()
        return self._loaded

    def _stored_codes(self, weight: PackedWeight, rows: slice) -> Tensor:
        """Some rows' packed codes, from the CPU kernels' copy."""
        assert self._loaded is not None
        if isinstance(weight, TrellisWeight):  # several symbols may have one value
            return pack_codes(self._loaded.weight.trellis_symbols(rows), weight.bits)
        return recover_codes(self._stored_rows(rows), weight.rows(rows))

    def _stored_rows(self, rows: slice) -> Tensor:
        """Some rows as the CPU's kernels hold them, behind the transform, in fp32."""
        assert self._loaded is not None
        ids = torch.arange(rows.start, rows.stop, dtype=torch.int32)
        return self._loaded.backend.embed(ids, self._loaded.weight)

    def _list_buffers(self) -> None:
        self._buffers.clear()
        for index, tensor in enumerate(_tensors_in(self._loaded or self._packed)):
            self.register_buffer(f"part_{index}", tensor, persistent=False)


def _tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in the fields of a dataclass, at any depth."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _tensors_in(getattr(value, field.name))
