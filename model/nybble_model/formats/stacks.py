"""Presents a layer's unquantized experts as stacked matrices, however the files hold them, and writes them back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_model.architecture.expert_storage import Fused, PerExpert
from nybble_model.architecture.experts import ExpertsSpec, Stack, experts_of
from nybble_model.architecture.layout import Layout
from nybble_model.formats.dense import LazyDense
from nybble_model.storage.tensor_store import StoredTensor, TensorStore

ReadExpert = Callable[[int, slice], Tensor]  # gives some of the N rows of an expert


def expert_runs(rows: range, height: int) -> Iterator[tuple[int, slice]]:
    """Each expert that some rows of a stack fall in, with those of its own `height` rows."""
    while rows:
        expert, first = divmod(rows[0], height)
        own_rows = range(first, min(height, rows.stop - expert * height), rows.step)
        yield expert, slice(own_rows.start, own_rows.stop, own_rows.step)
        rows = rows[len(own_rows) :]


@dataclass(frozen=True, slots=True, kw_only=True)
class _StackedTensor(StoredTensor):
    """A tensor [E * N, ...] that no file holds as such. A read takes only the experts whose rows it asks for."""

    num_experts: int
    read_expert: ReadExpert

    def read(self, *index: slice) -> Tensor:
        rows = range(self.shape[0])[index[0]] if index else range(self.shape[0])
        assert isinstance(self.dtype, torch.dtype)
        columns = (slice(None), *index[1:])
        shape = torch.empty((len(rows), *self.shape[1:]), device="meta")[columns].shape
        values = torch.empty(shape, dtype=self.dtype)

        num_read = 0
        for expert, own_rows in expert_runs(rows, self.shape[0] // self.num_experts):
            part = self.read_expert(expert, own_rows)
            values[num_read : num_read + len(part)] = part[columns]
            num_read += len(part)
        return values


def choose_stacks(store: TensorStore, spec: ExpertsSpec, is_stored: Callable[[str], bool]) -> list[Stack]:
    """The spec's stacks in the storage that the files have. `is_stored` says whether they hold a linear module.

    If they have none, it is the nearest, so that reading it names a tensor that is missing or of another shape.
    """

    def likeness(stack: Stack) -> int:
        place = stack.place
        if isinstance(place, PerExpert):
            return 2 * is_stored(place.module(0))
        has_shape = store.shape(place.tensor) == place.shape(stack.num_experts, stack.expert_shape)
        return (place.tensor in store) + has_shape

    return max(map(spec.stacks, spec.storages), key=lambda stacks: sum(map(likeness, stacks)))


def find_dense_stack(store: TensorStore, stack: Stack) -> LazyDense:
    """The stacked matrix [E * N, K] of unquantized experts."""
    place = stack.place
    width, num_inputs = stack.expert_shape
    name = f"{stack.module}.weight"
    shape = stack.num_experts * width, num_inputs
    if isinstance(place, PerExpert):
        return LazyDense(_stack_modules(store, stack, place, "weight", stack.expert_shape), shape, transposed=False)
    tensor = store.find(place.tensor, place.shape(stack.num_experts, stack.expert_shape))

    def read_expert(expert: int, rows: slice) -> Tensor:
        (values,) = tensor.read(slice(expert, expert + 1))
        outputs: Tensor = values.T if place.transposed else values
        return outputs[place.outputs(width)][rows]

    return LazyDense(_stacked(stack, name, shape, tensor, read_expert), shape, transposed=False)


def find_stacked_bias(store: TensorStore, stack: Stack) -> StoredTensor:
    """The stacked bias [E * N]."""
    place = stack.place
    width = stack.expert_shape[0]
    if isinstance(place, PerExpert):
        return _stack_modules(store, stack, place, "bias", (width,))
    tensor = store.find(place.bias_tensor, (stack.num_experts, place.num_projections * width))

    def read_expert(expert: int, rows: slice) -> Tensor:
        return tensor.read(slice(expert, expert + 1))[0, place.outputs(width)][rows]

    return _stacked(stack, f"{stack.module}.bias", (stack.num_experts * width,), tensor, read_expert)


def _stack_modules(
    store: TensorStore, stack: Stack, place: PerExpert, field: str, expert_shape: tuple[int, ...]
) -> StoredTensor:
    """The tensor `field` of every expert's module. All must have the type of the first."""
    first = store.find(f"{place.module(0)}.{field}", expert_shape)
    assert isinstance(first.dtype, torch.dtype)
    names = (f"{place.module(expert)}.{field}" for expert in range(stack.num_experts))
    tensors = [store.find(name, expert_shape, (first.dtype,)) for name in names]
    shape = (stack.num_experts * expert_shape[0], *expert_shape[1:])
    return _stacked(stack, f"{stack.module}.{field}", shape, first, lambda expert, rows: tensors[expert].read(rows))


def _stacked(
    stack: Stack, name: str, shape: tuple[int, ...], like: StoredTensor, read_expert: ReadExpert
) -> StoredTensor:
    return _StackedTensor(
        file=like.file, key=name, shape=shape, dtype=like.dtype, num_experts=stack.num_experts, read_expert=read_expert
    )


def published_stacks(layout: Layout, part: int | None) -> list[Stack]:
    """The stacks of a part of the layout, in the places that the family's published models have."""
    if part is None:
        return []
    return [stack for experts in experts_of(layout.spec.layers[part]) for stack in experts.stacks(experts.storages[0])]


def per_expert_stacks(layout: Layout) -> dict[str, Stack]:
    """All of the layout's stacks by module, in the places that quantized models have."""
    mixtures = [experts for layer in layout.spec.layers for experts in experts_of(layer)]
    return {stack.module: stack for experts in mixtures for stack in experts.stacks(experts.per_expert_storage)}


def unstack(tensors: Mapping[str, Tensor], stacks: Iterable[Stack]) -> dict[str, Tensor]:
    """`tensors`, with the dense weight and the bias of each stack moved to the stack's place."""
    result = dict(tensors)
    for stack in stacks:
        for field in ("weight", "bias"):
            stacked = result.pop(f"{stack.module}.{field}", None)
            if stacked is None:
                continue
            by_expert = torch.unflatten(stacked, 0, (stack.num_experts, -1))
            if isinstance(stack.place, PerExpert):
                for expert, values in enumerate(by_expert):
                    result[f"{stack.place.module(expert)}.{field}"] = values
            else:
                _write_fused(result, stack, stack.place, by_expert)
    return result


def _write_fused(tensors: dict[str, Tensor], stack: Stack, place: Fused, values: Tensor) -> None:
    """Write weights [E, N, K] or biases [E, N] into their fused tensor, which the first of its projections makes."""
    width = stack.expert_shape[0]
    if values.dim() == 2:
        name, shape = place.bias_tensor, (stack.num_experts, place.num_projections * width)
        whole = tensors.setdefault(name, values.new_empty(shape))
    else:
        whole = tensors.setdefault(place.tensor, values.new_empty(place.shape(stack.num_experts, stack.expert_shape)))
        if place.transposed:
            whole = whole.transpose(1, 2)
    whole[:, place.outputs(width)] = values
