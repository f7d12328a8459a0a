"""The base of the fast back ends, which turns each call of an op into data."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, Backend, ClampedSwiglu, Experts, KVCache, L, SlotCache
from nybble_kernels.batch import Batch
from nybble_kernels.lora import LoraSlots
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.step import OpList, placeholder, placeholder_batch
from nybble_kernels.routing import Routing
from nybble_kernels.slots import conv_slot_size, delta_slot_size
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

    def add_lora(self, x: Tensor, ys: Sequence[Tensor], lora: LoraSlots, token_slots: Tensor) -> Tensor:
        assert x.shape[1] == lora.shape.num_inputs and len(x) <= len(token_slots)
        assert [y.shape for y in ys] == [(len(x), width) for width in lora.shape.widths]
        out = placeholder((len(x), sum(lora.shape.widths)), ys[0].dtype)
        return self._submit(ops.AddLora(x, tuple(ys), lora, token_slots, out=out))

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        routing.check(logits.shape[1])
        assert logits.dtype == torch.float32
        out = placeholder((len(logits), 2 * routing.top_k), torch.float32)
        return self._submit(ops.Route(logits, routing, out=out))

    def expert_linear(self, x: Tensor, experts: Experts[L], routes: Tensor) -> Tensor:
        num_outputs, num_inputs = experts.shape
        top_k = routes.shape[1] // 2
        assert len(x) == len(routes) and x.shape[1] in (num_inputs, top_k * num_inputs)
        return self._submit(ops.ExpertLinear(x, experts, routes, out=self._out(len(x), top_k * num_outputs)))

    def head_linear(self, x: Tensor, heads: Experts[L]) -> Tensor:
        num_outputs, num_inputs = heads.shape
        assert x.shape[1] == heads.num_experts * num_inputs
        return self._submit(ops.HeadLinear(x, heads, out=self._out(len(x), heads.num_experts * num_outputs)))

    def combine(self, y: Tensor, routes: Tensor) -> Tensor:
        top_k = routes.shape[1] // 2
        assert len(y) == len(routes) and y.shape[1] % top_k == 0
        return self._submit(ops.Combine(y, routes, out=self._out(len(y), y.shape[1] // top_k)))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        assert x.shape == y.shape
        return self._submit(ops.Add(x, y, out=self._out(*x.shape)))

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        assert x.shape == y.shape
        return self._submit(ops.Multiply(x, y, out=self._out(*x.shape)))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._submit(ops.Scale(x, factor, out=self._out(*x.shape)))

    def scale_by_position(self, x: Tensor, positions: Tensor, *, beta: float, period: int) -> Tensor:
        assert len(x) == len(positions) and period > 0
        return self._submit(ops.ScaleByPosition(x, positions, beta, period, out=self._out(*x.shape)))

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        assert limit > 0
        return self._submit(ops.Clamp(x, limit, out=self._out(*x.shape)))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        assert cap > 0
        return self._submit(ops.SoftCap(x, cap, out=placeholder(x.shape, x.dtype)))

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        assert len(x) == len(y)
        return self._submit(ops.Concat(x, y, out=self._out(len(x), x.shape[1] + y.shape[1])))

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
        assert x.shape[1] % len(weight) == 0
        assert bias is None or bias.shape == weight.shape
        return self._submit(ops.Norm(x, weight, bias, eps, center, out=self._out(*x.shape)))

    def mean_square(self, x: Tensor, full_width: int) -> Tensor:
        return self._submit(ops.MeanSquare(x, full_width, out=placeholder((len(x), 1), torch.float32)))

    def split_norm(self, x: Tensor, mean_square: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        assert mean_square.shape == (len(x), 1) and weight.shape == x.shape[1:]
        return self._submit(ops.SplitNorm(x, mean_square, weight, eps, out=self._out(*x.shape)))

    def activate(self, x: Tensor, kind: Activation | ClampedSwiglu, times: Tensor | None = None) -> Tensor:
        assert times is not None or not isinstance(kind, ClampedSwiglu)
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
        k: Tensor | None,
        v: Tensor | None,
        cache: KVCache,
        batch: Batch,
        *,
        group: int,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        kv_width = cache.num_kv_heads * cache.head_dim
        assert q.shape[1] % kv_width == 0
        assert (k is None) == (v is None)
        assert all(x is None or x.shape == (len(q), kv_width) for x in (k, v))
        assert sinks is None or sinks.shape == (q.shape[1] // cache.head_dim,)
        assert soft_cap is None or soft_cap > 0
        out = self._out(*q.shape)
        return self._submit(ops.Attention(q, k, v, cache, batch, group, scale, window, sinks, soft_cap, out=out))

    def latent_attention(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        group: int,
        scale: float,
    ) -> Tensor:
        num_heads, left_over = divmod(q_latent.shape[1], cache.head_dim)
        assert not left_over and latent.shape == (len(q_latent), cache.head_dim)
        assert len(k_rope) == len(latent) and q_rope.shape == (len(latent), num_heads * k_rope.shape[1])
        out = self._out(*q_latent.shape)
        return self._submit(ops.LatentAttention(q_latent, q_rope, latent, k_rope, cache, batch, group, scale, out=out))

    def causal_conv(self, x: Tensor, taps: Tensor, cache: SlotCache, batch: Batch) -> Tensor:
        kernel_size, num_channels = taps.shape
        assert batch.states is not None and x.shape[1] == num_channels
        assert cache.slots.shape[1] == conv_slot_size(num_channels, kernel_size, cache.max_drafts)
        return self._submit(ops.CausalConv(x, taps, cache, batch, out=self._out(*x.shape)))

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        decay_rates: Tensor,
        dt_bias: Tensor,
        cache: SlotCache,
        batch: Batch,
        *,
        key_dim: int,
    ) -> Tensor:
        num_heads = len(decay_rates)
        assert batch.states is not None and q.shape == k.shape and len(q) == len(v)
        assert k.shape[1] % key_dim == 0 and num_heads % (k.shape[1] // key_dim) == 0 and v.shape[1] % num_heads == 0
        assert a.shape == b.shape == (len(q), num_heads) and a.dtype == b.dtype == torch.float32
        assert cache.slots.shape[1] == delta_slot_size(num_heads, key_dim, v.shape[1] // num_heads, cache.max_drafts)
        out = self._out(*v.shape)
        return self._submit(ops.DeltaRule(q, k, v, a, b, decay_rates, dt_bias, cache, batch, key_dim, out=out))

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
