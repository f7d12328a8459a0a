"""The back end that runs ops as Triton kernels on a GPU. No op of a forward pass waits for the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from nybble_kernels.backend import BackendSettings, Draw, KVCache
from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.cache import cache_triton_binaries
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.recording import RecordingBackend
from nybble_kernels.oplist.step import Bindings, OpList
from nybble_kernels.reference.attention import new_kv_cache
from nybble_kernels.reference.backend import rotary_angles
from nybble_kernels.transform import InputTransform
from nybble_kernels.triton import tiles
from nybble_kernels.triton.activate import activate
from nybble_kernels.triton.attention import paged_attention
from nybble_kernels.triton.cache_write import write_cache
from nybble_kernels.triton.causal_conv import causal_conv
from nybble_kernels.triton.choices import sort_choices
from nybble_kernels.triton.combine import combine
from nybble_kernels.triton.delta_rule import delta_rule
from nybble_kernels.triton.dense import head_matmul, is_router, router_matmul
from nybble_kernels.triton.elementwise import Elementwise, elementwise, mean_square, with_adjacent_columns
from nybble_kernels.triton.fusion import (
    AddNorm,
    AfterLinears,
    Convolve,
    GroupedLinear,
    RotateAttend,
    RotatePair,
    RouteTokens,
    SortChoices,
    ThenPrepare,
    fuse_for_gpu,
)
from nybble_kernels.triton.graphs import CapturedSteps, eager_recorder, graph_recorder
from nybble_kernels.triton.grouped_matmul import Needs, grouped_matmul
from nybble_kernels.triton.latent_attention import latent_attention
from nybble_kernels.triton.layers import DenseLayer, Layer, PackedLayer
from nybble_kernels.triton.layout import repack
from nybble_kernels.triton.lora import add_lora
from nybble_kernels.triton.norm import Residual, norm
from nybble_kernels.triton.numerics import INTERPRETED
from nybble_kernels.triton.rotary import rotate
from nybble_kernels.triton.route import route
from nybble_kernels.triton.sampling import sample
from nybble_kernels.triton.splits import add_splits
from nybble_kernels.weights import DenseWeight, Weight


class TritonBackend(RecordingBackend[Layer]):
    """Triton kernels on one GPU, with fp16 or bf16 activations. Small steps replay from CUDA graphs."""

    name = "triton"
    int8_activations = False
    supports_float32 = False
    supports_int8_activations = False
    has_decode_graphs = True
    is_emulated = bool(INTERPRETED)
    is_tunable = not INTERPRETED
    enforce_eager = False  # whether small steps, too, launch each kernel directly

    def __init__(self, device: torch.device | str, *, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"The triton back end cannot compute in {dtype}. Use float16 or bfloat16.")
        if self.kv_dtype not in (dtype, torch.int8):
            raise ValueError(f"The triton back end cannot keep a KV cache in {kv_dtype}. Use {dtype} or int8.")
        if self.device.type == "cpu" and not INTERPRETED:
            raise ValueError("The triton back end needs a GPU. To interpret it on a CPU, set TRITON_INTERPRET=1.")
        cache_triton_binaries()
        self.card = tiles.find_card(self.device)
        self.tuned = tiles.tuned(self.detail)

    @classmethod
    def create(cls, settings: BackendSettings) -> Self:
        backend = cls(settings.device, dtype=settings.dtype, kv_dtype=settings.kv_dtype)
        backend.enforce_eager = settings.enforce_eager
        return backend

    @property
    def detail(self) -> str:
        return "interpreter" if INTERPRETED else super().detail

    def load(self, weight: Weight, bias: Tensor | None = None) -> Layer:
        if bias is not None:
            bias = bias.to(self.device, torch.float32).contiguous()
        if isinstance(weight, DenseWeight):
            return DenseLayer(weight.values.to(self.device, self.dtype).contiguous(), bias)
        planar = repack(weight, self.device, self.dtype)
        tiling = self.tuned.get(tiles.key(planar)) or tiles.by_rule(planar, self.card)
        if bias is None:
            bias = planar.low.new_empty(0, dtype=torch.float32)
        return PackedLayer(planar, bias, tiling)

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return new_kv_cache(num_blocks, num_kv_heads, head_dim, self.kv_dtype, self.device)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        with self._current_device():
            return sample(with_adjacent_columns(logits), draws).tolist()

    def capture(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> Callable[[BatchSize], Tensor]:
        op_list = fuse_for_gpu(self.record(forward, buffers))
        record = eager_recorder if self.enforce_eager else graph_recorder(self.device)
        return CapturedSteps(partial(self.replay, op_list), buffers, record)

    def replay(self, op_list: OpList, batch: Batch) -> Tensor:
        """Launch the ops of a list on a batch. Each activation goes back to torch's allocator after its last use."""
        bindings = Bindings(op_list, batch)
        with self._current_device():
            for op, expiring in op_list.with_lifetimes():
                self._launch_into(bindings, op)
                for output in expiring:
                    bindings.release(output)
        return bindings.resolve(op_list.result)

    def _run_now(self, op: ops.Primitive) -> Tensor:
        with self._current_device():
            (result,) = self._launch(op)
        return result

    def _current_device(self) -> torch.cuda.device:
        """Triton launches on the current device, wherever the tensors are. To torch, -1 means no change."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _launch_into(self, bindings: Bindings, op: ops.Op) -> None:
        if isinstance(op, AfterLinears):
            self._launch_linears(bindings, op.linears)
            self._launch_into(bindings, op.reader)
            for linear in op.linears:
                bindings.release(linear.out)
            return
        results = self._launch(bindings.resolve(op))
        for output, result in zip(op.outputs, results, strict=True):
            bindings.bind(output, result)

    def _launch_linears(self, bindings: Bindings, linears: tuple[ops.Linear | GroupedLinear, ...]) -> None:
        """Launch matmuls that do not read each other's results, side by side, and leave those in splits."""
        inputs = [self._operand(bindings.resolve(linear.x)) for linear in linears]
        joins = False
        for linear, x in zip(linears, inputs, strict=True):
            if isinstance(linear, GroupedLinear):
                bindings.bind(linear.out, self._multiply_grouped(x, bindings.resolve(linear), joins=joins))
            else:
                bindings.bind(linear.out, _multiply(x, linear, joins=joins))
            joins = _can_be_joined(linear, len(x))

    def _multiply_grouped(self, x: Tensor, op: GroupedLinear, *, joins: bool) -> Tensor:
        """The result of `op` for that input, which may be in splits."""
        needs: Needs = "nothing" if joins else "x"
        if op.is_first or not op.routes.is_contiguous():
            needs = "routes"
        return grouped_matmul(x, op.experts, op.routes.contiguous(), op.order, self.card, needs)

    def _launch(self, op: ops.Op, transform: InputTransform | None = None) -> tuple[Tensor, ...]:
        """Launch an op whose arguments are real. Returns a tensor for each of its outputs.

        `transform` applies to the last of them. Only the ops that fusion.py puts before one get it.
        """
        match op:
            case ThenPrepare():
                return self._launch(op.first, op.prepare.transform)
            case ops.Norm():
                return norm(self._operand(op.x), op, None, transform)
            case AddNorm():
                residual = Residual(self._operand(op.residual), 1.0 if op.factor is None else op.factor)
                return norm(self._operand(op.x), op.norm, residual, transform)
            case ops.Activate():
                times = None if op.times is None else self._operand(op.times)
                return (activate(self._operand(op.x), op.kind, times, transform, self.dtype),)
            case ops.Attention():
                return (self._attend(op, op.q, op.k, None, transform),)
            case RotateAttend(rotate_q=q, rotate_k=k):
                return (self._attend(op.attention, q.x, None if k is None else k.x, q.angles.contiguous(), transform),)
            case RotatePair():
                return self._launch(op.first) + self._launch(op.second)
            case ops.Communicate():
                op.collective(op.x)
                return ()
        return (self._launch_alone(op),)

    def _launch_alone(self, op: ops.Op) -> Tensor:
        """Launch an op that is never fused with a transform."""
        if isinstance(op, Elementwise):
            return elementwise(op)
        match op:
            case ops.Embed():
                table: Layer = op.table
                return table.embed(op.ids, op.first_id, self.dtype)
            case ops.Prepare():
                return activate(self._operand(op.x), None, None, op.transform, self.dtype)
            case ops.Linear():
                return add_splits(_multiply(self._operand(op.x), op, joins=False), op.out.dtype)
            case ops.AddLora():
                ys = [self._operand(y, op.out.dtype) for y in op.ys]
                return add_lora(self._operand(op.x), ys, op.lora, op.token_slots, op.out.dtype)
            case ops.Route():
                return route(self._operand(op.logits, torch.float32), op.routing, None)
            case RouteTokens():
                return route(self._operand(op.logits, torch.float32), op.routing, op.positions)
            case SortChoices():
                return sort_choices(op.routes.contiguous(), op.num_experts)
            case GroupedLinear():
                return add_splits(self._multiply_grouped(self._operand(op.x), op, joins=False), self.dtype)
            case ops.ExpertLinear():
                x, routes = self._operand(op.x), op.routes.contiguous()
                order = sort_choices(routes, op.experts.num_experts)
                return add_splits(grouped_matmul(x, op.experts, routes, order, self.card), self.dtype)
            case ops.Combine():
                return combine(self._operand(op.y), op.routes.contiguous(), self.dtype)
            case ops.HeadLinear():
                return head_matmul(self._operand(op.x), op.heads)
            case ops.LatentAttention():
                return self._attend_latents(op)
            case ops.CausalConv():
                return causal_conv([self._operand(op.x)], op, None)
            case Convolve():
                return causal_conv([self._operand(part) for part in op.parts], op.conv, op.kind)
            case ops.DeltaRule():
                return self._apply_delta_rule(op)
            case ops.MeanSquare():
                return mean_square(self._operand(op.x), op.full_width)
            case ops.Add():
                return op.x + op.y
            case ops.Scale():
                return op.x * op.factor
            case ops.RotaryAngles():
                return rotary_angles(op.positions, op.frequencies, op.gain)
            case ops.Rotate():
                return rotate(self._operand(op.x), op.angles.contiguous(), op.head_dim)
            case ops.LogitRows():
                return op.x.index_select(0, op.batch.logit_rows)
        raise NotImplementedError(f"The triton back end has no kernel for {type(op).__name__}.")

    def _attend(
        self, op: ops.Attention, q: Tensor, k: Tensor | None, angles: Tensor | None, transform: InputTransform | None
    ) -> Tensor:
        """The attention of `op` with these queries and keys, which are first rotated if there are angles."""
        k, v = (None if x is None else self._operand(x) for x in (k, op.v))
        slots = op.batch.page_tables[op.group].slots
        queries = write_cache(self._operand(q), k, v, angles, op.cache, slots, self.dtype)
        return paged_attention(queries, op, transform)

    def _attend_latents(self, op: ops.LatentAttention) -> Tensor:
        q_latent, q_rope, latent, k_rope = map(self._operand, (op.q_latent, op.q_rope, op.latent, op.k_rope))
        return latent_attention(replace(op, q_latent=q_latent, q_rope=q_rope, latent=latent, k_rope=k_rope))

    def _apply_delta_rule(self, op: ops.DeltaRule) -> Tensor:
        q, k, v = map(self._operand, (op.q, op.k, op.v))
        a, b = (self._operand(gate, torch.float32) for gate in (op.a, op.b))
        rates, dt_bias = op.decay_rates.contiguous(), op.dt_bias.contiguous()
        return delta_rule(replace(op, q=q, k=k, v=v, a=a, b=b, decay_rates=rates, dt_bias=dt_bias))

    def _operand(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Activations, or their splits, as a kernel takes them. They are in the back end's dtype unless it is given."""
        assert x.dtype == ((dtype or self.dtype) if x.dim() == 2 else torch.float32), f"activations are {x.dtype}"
        assert x.device.type == self.device.type, f"activations are on {x.device}, not {self.device}"
        return x if x.dim() == 3 else with_adjacent_columns(x)


def _multiply(x: Tensor, op: ops.Linear, *, joins: bool) -> Tensor:
    """The result of `op` for that input, which may be in splits."""
    layer: Layer = op.layer
    if isinstance(layer, PackedLayer):
        return layer.multiply(x, op.out.dtype, joins=joins)
    if is_router(layer, op.out.dtype):
        return router_matmul(x, layer)
    return layer.multiply(x, op.out.dtype)


def _can_be_joined(op: ops.Linear | GroupedLinear, num_tokens: int) -> bool:
    """Whether the matmul after this one may run beside it."""
    if op.out.shape[1] == 0:
        return False
    if isinstance(op, GroupedLinear):
        return True
    # cuBLAS would still be reading a decoded weight whose memory the next result may be given.
    return isinstance(op.layer, PackedLayer) and op.layer.tiling.for_tokens(num_tokens, float32=False) is not None
