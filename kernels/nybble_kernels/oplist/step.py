"""A recorded forward pass, with the lifetimes of its activations.

While a pass is recorded, each activation is a placeholder: a tensor on the meta device, which has a shape and no data.
The decoder slices it like any tensor, and a slice shares its storage, by which it is traced to the op that made it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage

from nybble_kernels.batch import Batch
from nybble_kernels.oplist.ops import Op

T = TypeVar("T")

_BATCH_INPUTS = ("token_ids", "positions", "hidden")  # the fields of a batch that ops take as tensors


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A stand-in for a [rows] or [rows, width] tensor that does not exist yet."""
    strides = (shape[1], 1) if len(shape) == 2 else (1,)
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def placeholder_batch(buffers: Batch) -> Batch:
    """The batch to record with: `buffers`, with placeholders for the tensors that ops take."""
    stand_ins: dict[str, Any] = {name: placeholder(x.shape, x.dtype) for name, x in _inputs(buffers).items()}
    return replace(buffers, **stand_ins)


def _inputs(batch: Batch) -> dict[str, Tensor]:
    fields = {name: getattr(batch, name) for name in _BATCH_INPUTS}
    return {name: tensor for name, tensor in fields.items() if tensor is not None}


def overlaps(a: Tensor, b: Tensor) -> bool:
    """Whether both are parts of one tensor."""
    return a.untyped_storage() is b.untyped_storage()


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether both are the same part of one tensor."""
    return overlaps(a, b) and (a.storage_offset(), a.shape, a.stride()) == (b.storage_offset(), b.shape, b.stride())


class OpList:
    """The ops of one forward pass, in order. It keeps alive every weight, cache and constant that they use."""

    def __init__(self, ops: Sequence[Op], batch: Batch, result: Tensor) -> None:
        """`batch` is the placeholder batch that the pass was given, and `result` is what it returned."""
        self.ops, self.batch, self.result = tuple(ops), batch, result
        self._last_use = {x.untyped_storage(): index for index, op in enumerate(ops) for x in op.tensors()}
        self._last_use[result.untyped_storage()] = len(ops)

        self._expiring: list[list[Tensor]] = [[] for _ in ops]
        for output in self._outputs():
            last_use = self._last_use[output.untyped_storage()]
            if last_use < len(ops):
                self._expiring[last_use].append(output)

    def is_used_after(self, x: Tensor, index: int) -> bool:
        """Whether an op after number `index`, or the caller, reads any part of the tensor that x belongs to."""
        return self._last_use[x.untyped_storage()] > index

    def with_lifetimes(self) -> Iterator[tuple[Op, list[Tensor]]]:
        """Each op, with the outputs so far that nothing reads after it, whose memory can then be reused."""
        return zip(self.ops, self._expiring, strict=True)

    def check(self) -> None:
        """Raise TypeError if the pass did something to an activation that the list does not hold."""
        wholes = {x.untyped_storage(): x for x in (*_inputs(self.batch).values(), *self._outputs())}
        has_meta_constants = self.batch.seq_starts.is_meta
        for x in (*(x for op in self.ops for x in op.tensors()), self.result):
            whole = wholes.get(x.untyped_storage())
            if whole is None:
                is_valid = has_meta_constants or not x.is_meta
            else:
                is_valid = (len(x), x.stride(), x.dtype) == (len(whole), whole.stride(), whole.dtype)
            if not is_valid:
                raise TypeError(
                    f"A {list(x.shape)} tensor of the captured forward pass was computed by torch. "
                    "Use only the back end's ops and column slices."
                )

    def _outputs(self) -> Iterator[Tensor]:
        for op in self.ops:
            yield from op.outputs


class Bindings:
    """The real tensors that stand behind an op list's placeholders in a run."""

    def __init__(self, op_list: OpList, batch: Batch) -> None:
        """The run takes its inputs from `batch`, which may have fewer rows than the recorded one."""
        self._recorded_batch, self._batch = op_list.batch, batch
        self._tensors: dict[UntypedStorage, Tensor] = {}
        for name, stand_in in _inputs(op_list.batch).items():
            self.bind(stand_in, getattr(batch, name))

    def bind(self, output: Tensor, tensor: Tensor) -> None:
        """Let `tensor` stand behind a placeholder and its slices."""
        self._tensors[output.untyped_storage()] = tensor

    def release(self, output: Tensor) -> Tensor:
        """Forget the tensor behind a placeholder, and return it."""
        return self._tensors.pop(output.untyped_storage())

    def resolve(self, item: T) -> T:
        """A tensor, an op or any argument of one, with the real tensors in place of the bound placeholders."""
        if isinstance(item, Tensor):
            return cast(T, self._resolve_tensor(item))
        if isinstance(item, Op):
            fields = {name: self.resolve(field) for name, field in vars(item).items()}
            return type(item)(**fields)
        if isinstance(item, tuple):
            return cast(T, tuple(self.resolve(part) for part in item))
        if item is self._recorded_batch:
            return cast(T, self._batch)
        return item

    def _resolve_tensor(self, x: Tensor) -> Tensor:
        whole = self._tensors.get(x.untyped_storage())
        if whole is None:  # a constant, or a result that is yet to be made
            return x
        if x.shape[1:] == whole.shape[1:]:
            return whole
        return whole.narrow(1, int(x.storage_offset()), x.shape[1])
