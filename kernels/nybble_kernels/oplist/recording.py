"""The base of the fast back ends, which turns each call of an op into data."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Backend, KVCache, L
from nybble_kernels.batch import Batch
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.step import OpList, placeholder, placeholder_batch
from nybble_kernels.transform import InputTransform


class RecordingBackend(Backend[L]):
    """A back end whose ops check their shapes and then run at once or, during `record`, join a list."""

    _recorded: list[ops.Op] | None = None

    @abstractmethod
    def _run_now(self, op: ops.Primitive) -> Tensor:
        """Compute one op. Its arguments are real, and its `out` is a placeholder for what this returns."""

    def record(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> OpList:
        """The ops that `forward` calls for a batch like `buffers`. Nothing is computed."""
        batch = placeholder_batch(buffers)
        recorded: list[ops.Op] = []
        self._recorded = recorded
        try:
            result = forward(batch)
        finally:
            self._recorded = None
        op_list = OpList(recorded, batch, result)
        op_list.check()
        return op_list

    def embed(self, ids: Tensor, table: L, first_id: int = 0) -> Tensor:
        return self._submit(ops.Embed(ids, table, first_id, out=self._out(len(ids), table.shape[1])))

    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        return self._submit(ops.Prepare(x, transform, out=self._out(len(x), transform.width(x.shape[1]))))

    def linear(self, x: Tensor, layer: L, *, float32: bool = False) -> Tensor:
        num_outputs, num_inputs = layer.shape
        assert x.shape[1] == num_inputs
        out = placeholder((len(x), num_outputs), torch.float32 if float32 else self.dtype)
        return self._submit(ops.Linear(x, layer, out=out))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        assert x.shape == y.shape
        return self._submit(ops.Add(x, y, out=self._out(*x.shape)))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._submit(ops.Scale(x, factor, out=self._out(*x.shape)))

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
        assert x.shape[1] % len(weight) == 0
        assert bias is None or bias.shape == weight.shape
        return self._submit(ops.Norm(x, weight, bias, eps, center, out=self._out(*x.shape)))

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        assert times is None or times.shape == x.shape
        return self._submit(ops.Activate(x, kind, times, out=self._out(*x.shape)))

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        out = placeholder((len(positions), 2 * len(frequencies)), torch.float32)
        return self._submit(ops.RotaryAngles(positions, frequencies, gain, out=out))

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        assert len(x) == len(angles) and x.shape[1] % head_dim == 0 and angles.shape[1] <= head_dim
        return self._submit(ops.Rotate(x, angles, head_dim, out=self._out(*x.shape)))

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        group: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        kv_width = cache.num_kv_heads * cache.head_dim
        assert k.shape == v.shape == (len(q), kv_width) and q.shape[1] % kv_width == 0
        return self._submit(ops.Attention(q, k, v, cache, batch, group, scale, window, out=self._out(*q.shape)))

    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return self._submit(ops.LogitRows(x, batch, out=self._out(len(batch.logit_rows), x.shape[1])))

    def communicate(self, x: Tensor, collective: Callable[[Tensor], None]) -> Tensor:
        if self._recorded is None:
            return super().communicate(x, collective)
        self._recorded.append(ops.Communicate(x, collective))
        return x

    def _submit(self, op: ops.Primitive) -> Tensor:
        if self._recorded is None:
            return self._run_now(op)
        self._recorded.append(op)
        return op.out

    def _out(self, *shape: int) -> Tensor:
        return placeholder(shape, self.dtype)
