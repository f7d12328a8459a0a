"""The reference back end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble_kernels.backend import (
    Activation,
    Backend,
    BackendSettings,
    ClampedSwiglu,
    Draw,
    Experts,
    KVCache,
    SlotCache,
)
from nybble_kernels.batch import Batch
from nybble_kernels.lora import LoraSlots
from nybble_kernels.packing import BLOCK, HOST_CHUNK_WEIGHTS, row_chunks
from nybble_kernels.reference.attention import latent_attention, new_kv_cache, paged_attention, write_cache
from nybble_kernels.reference.experts import GroupedLinear, combine, route
from nybble_kernels.reference.lora import add_lora
from nybble_kernels.reference.recurrent import causal_conv, delta_rule
from nybble_kernels.reference.sampling import sample
from nybble_kernels.routing import Routing
from nybble_kernels.tables import round_table
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import CodebookWeight, PackedWeight, SuperblockWeight, Weight

_CHUNK_WEIGHTS = 1 << 24  # dequantized at a time, which bounds the scratch memory of a large head


@dataclass(frozen=True, slots=True)
class PlainLayer:
    """A weight and its bias, as they are stored."""

    weight: Weight
    bias: Tensor | None  # [N] fp32
    is_spared: bool = False  # from 8-bit activations

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + (0 if self.bias is None else self.bias.nbytes)

    def rows(self, index: slice) -> "PlainLayer":
        """The layer of some output channels, in the same memory."""
        return replace(self, weight=self.weight.rows(index), bias=None if self.bias is None else self.bias[index])


def round_to_int8(x: Tensor) -> Tensor:
    """x rounded to 8 bits and back to fp32. Each 32 inputs share the scale max|x| / 127."""
    blocks = torch.unflatten(F.pad(x, (0, -x.shape[1] % BLOCK)), 1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    gain = torch.full_like(largest, 127) / largest  # a true division, as in the kernels
    rounded = (blocks * gain).round() * (largest / 127)
    return rounded.flatten(1)[:, : x.shape[1]]


def rotary_angles(positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    """As `Backend.rotary_angles`."""
    angles = positions[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


class ReferenceBackend(Backend[PlainLayer]):
    """The ops in plain torch. Each computes in fp32 and rounds once."""

    name = "reference"

    def __init__(
        self,
        device: torch.device | str = "cpu",
        *,
        dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype = torch.float32,
        int8_activations: bool = False,
    ) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.int8_activations = int8_activations

    @classmethod
    def create(cls, settings: BackendSettings) -> Self:
        return cls(
            settings.device,
            dtype=settings.dtype,
            kv_dtype=settings.kv_dtype,
            int8_activations=settings.int8_activations,
        )

    def load(self, weight: Weight, bias: Tensor | None = None) -> PlainLayer:
        return PlainLayer(weight.to(self.device), None if bias is None else bias.to(self.device, torch.float32))

    def without_rounding(self, layer: PlainLayer) -> PlainLayer:
        is_packed = isinstance(layer.weight, PackedWeight)
        return replace(layer, is_spared=True) if self.int8_activations and is_packed else layer

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return new_kv_cache(num_blocks, num_kv_heads, head_dim, self.kv_dtype, self.device)

    def embed(self, ids: Tensor, table: PlainLayer, first_id: int = 0) -> Tensor:
        rows = ids.long() - first_id
        inside = rows.clamp(0, table.weight.shape[0] - 1)
        values = table.weight.rows(inside).dequantize()
        return values.where((rows == inside)[:, None], 0).to(self.dtype)

    def linear(self, x: Tensor, layer: PlainLayer, *, float32: bool = False) -> Tensor:
        x, weight = x.float(), layer.weight
        rounds_inputs = self.int8_activations and not layer.is_spared
        if rounds_inputs and isinstance(weight, CodebookWeight | SuperblockWeight) and weight.table is not None:
            rounded = round_table(weight.table)
            if rounded is not None:
                x = round_to_int8(x)
                weight = replace(weight, table=rounded.values().to(self.device))
        elif rounds_inputs and isinstance(weight, PackedWeight):
            x = round_to_int8(x)
        chunk_weights = _CHUNK_WEIGHTS
        if x.is_cpu:  # small chunks cost no page faults, but each reads all of x again
            chunk_weights = min(chunk_weights, max(HOST_CHUNK_WEIGHTS // 2, x.numel()))
        chunks = row_chunks(weight.shape, chunk_weights)
        parts = [x @ weight.rows(rows).dequantize().T for rows in chunks]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        if layer.bias is not None:
            y += layer.bias
        return y if float32 else y.to(self.dtype)

    def add_lora(self, x: Tensor, ys: Sequence[Tensor], lora: LoraSlots, token_slots: Tensor) -> Tensor:
        return add_lora(x, ys, lora, token_slots).to(ys[0].dtype)

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        return route(logits, routing)

    def expert_linear(self, x: Tensor, experts: Experts[PlainLayer], routes: Tensor) -> Tensor:
        num_outputs = experts.shape[0]

        def layer_of(expert: int) -> PlainLayer:
            return experts.stacked.rows(slice(expert * num_outputs, (expert + 1) * num_outputs))

        def product(expert: int, inputs: Tensor) -> Tensor:
            return self.linear(inputs, layer_of(expert), float32=True)

        def gradient(expert: int, output_gradients: Tensor) -> Tensor:
            return output_gradients @ layer_of(expert).weight.dequantize()

        apply: Callable[..., Tensor] = GroupedLinear.apply
        return apply(x.float(), routes.detach(), experts.shape, product, gradient).to(self.dtype)

    def head_linear(self, x: Tensor, heads: Experts[PlainLayer]) -> Tensor:
        matrices = heads.stacked.weight.dequantize().view(heads.num_experts, *heads.shape)
        by_head = torch.unflatten(x.float(), 1, (heads.num_experts, -1))
        return torch.einsum("thk,hnk->thn", by_head, matrices).flatten(1).to(self.dtype)

    def combine(self, y: Tensor, routes: Tensor) -> Tensor:
        return combine(y, routes).to(self.dtype)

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
        assert (k is None) == (v is None)
        pages = batch.page_tables[group]
        if k is not None and v is not None:
            write_cache(cache, pages.slots, k, v)
        out = paged_attention(q, cache, batch, pages, scale=scale, window=window, sinks=sinks, soft_cap=soft_cap)
        return out.to(self.dtype)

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
        pages = batch.page_tables[group]
        return latent_attention(q_latent, q_rope, latent, k_rope, cache, batch, pages, scale=scale).to(self.dtype)

    def causal_conv(self, x: Tensor, taps: Tensor, cache: SlotCache, batch: Batch) -> Tensor:
        return causal_conv(x, taps, cache, batch).to(self.dtype)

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
        return delta_rule(q, k, v, a, b, decay_rates, dt_bias, cache, batch, key_dim).to(self.dtype)

    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        shape = (len(x), transform.width(x.shape[1]))
        x = x.float()
        if transform.gather is not None:
            after_a_zero = F.pad(x, (1, 0))  # which index -1 takes
            x = after_a_zero.index_select(1, transform.gather + 1)
        if transform.scale is not None:
            x = x * transform.scale
        for power in range(transform.hadamard.bit_length() - 1):  # the fast Walsh-Hadamard transform
            a, b = x.reshape(-1, 2, 2**power).unbind(1)
            x = torch.stack([a + b, a - b], dim=1)
        return (x.reshape(shape) / math.sqrt(transform.hadamard)).to(self.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def scale_by_position(self, x: Tensor, positions: Tensor, *, beta: float, period: int) -> Tensor:
        factors = 1 + beta * torch.log1p((positions // period).float())
        return (x.float() * factors[:, None]).to(self.dtype)

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        return x.clamp(-limit, limit)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (cap * torch.tanh(x.float() / cap)).to(x.dtype)

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], dim=1)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
        runs = torch.unflatten(x.float(), 1, (-1, len(weight)))
        if center:
            runs = runs - runs.mean(-1, keepdim=True)
        out = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight
        if bias is not None:
            out = out + bias
        return out.flatten(1).to(self.dtype)

    def mean_square(self, x: Tensor, full_width: int) -> Tensor:
        return x.float().square().sum(1, keepdim=True) / full_width

    def split_norm(self, x: Tensor, mean_square: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        return (x.float() * torch.rsqrt(mean_square + eps) * weight).to(self.dtype)

    def activate(self, x: Tensor, kind: Activation | ClampedSwiglu, times: Tensor | None = None) -> Tensor:
        match kind:
            case ClampedSwiglu(alpha=alpha, limit=limit):
                assert times is not None
                gate = x.float().clamp(max=limit)
                out = gate * torch.sigmoid(alpha * gate)
                times = times.float().clamp(-limit, limit) + 1
            case "silu":
                out = F.silu(x.float())
            case "gelu":
                out = F.gelu(x.float())
            case "gelu_tanh":
                out = F.gelu(x.float(), approximate="tanh")
            case "relu":
                out = F.relu(x.float())
            case "sigmoid":
                out = x.float().sigmoid()
        if times is not None:
            out = out * times
        return out.to(self.dtype)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        return rotary_angles(positions, frequencies, gain)

    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        a, b, rest = x.float().unflatten(1, (-1, head_dim)).split([half, half, head_dim - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).flatten(1).to(self.dtype)

    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, batch.logit_rows)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return sample(logits, draws).tolist()
