"""The ops that a back end provides. `reference` defines the right answer for each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK, Batch, BatchSize
from nybble_kernels.lora import LoraShape, LoraSlots
from nybble_kernels.routing import Routing
from nybble_kernels.transform import InputTransform
from nybble_kernels.weights import Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]
UNIT_LENGTH_EPS = 1e-6  # added to the sum of squares by whose root `delta_rule` divides a query or a key

ReadLayers = Callable[[], Iterable[tuple[Weight, Tensor | None]]]  # reads some weights, each with its bias
ReadExperts = Callable[[range], tuple[Weight, Tensor | None]]  # reads those experts' rows of a stack, and of its bias


@dataclass(frozen=True, slots=True, kw_only=True)
class ClampedSwiglu:
    """gpt-oss's gated activation: g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within +-`limit`."""

    alpha: float
    limit: float


class Loaded(Protocol):
    """A weight and its bias in a back end's own layout."""

    @property
    def nbytes(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int]:
        """The weight's numbers of outputs and inputs."""


L = TypeVar("L", bound=Loaded)


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts(Generic[L]):
    """One projection of all of a layer's experts."""

    stacked: L  # their rows, expert after expert. A back end may pad each expert's rows.
    num_experts: int
    shape: tuple[int, int]  # one expert's numbers of outputs and inputs

    @property
    def nbytes(self) -> int:
        return self.stacked.nbytes


@dataclass(frozen=True, slots=True, kw_only=True)
class KVCache:
    """One layer's paged KV cache. The first two axes are [block, KV head]; the back end lays out the rest."""

    keys: Tensor
    values: Tensor
    head_dim: int

    @property
    def num_kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotCache:
    """One recurrent op's state, for all requests. Copying a row copies a state; the back end lays out a row."""

    slots: Tensor  # [num_slots, slot_size] fp32
    max_drafts: int  # whose inputs a slot can save

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes


Cache = KVCache | SlotCache


def kv_head_bytes(head_dim: int, kv_dtype: torch.dtype) -> int:
    """The bytes of the key and the value of one KV head and position."""
    scale_bytes = 4 if kv_dtype == torch.int8 else 0  # an fp32 max|x| / 127
    return 2 * (head_dim * kv_dtype.itemsize + scale_bytes)


def page_size(head_dim: int, kv_dtype: torch.dtype) -> int:
    """The elements of one KV head's keys, or values, in a block. Those of int8 end in KV_BLOCK scales."""
    return KV_BLOCK * kv_head_bytes(head_dim, kv_dtype) // (2 * kv_dtype.itemsize)


class Draw(NamedTuple):
    """The sampling parameters for one token. The filters apply in the order top_k, top_p, min_p and keep ties."""

    temperature: float  # 0 picks the first largest logit
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): picks from the kept tokens' cumulative weights, in token order


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendSettings:
    """Where and in which types a back end computes. `Backend` explains the fields."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    int8_activations: bool
    num_threads: int  # of its thread pool, if it has one
    enforce_eager: bool = False  # record no CUDA graphs


class Backend(ABC, Generic[L]):
    """The primitive ops of a decoder, on one device.

    Activations are [num_tokens, width] in `dtype`, and may be column slices of a wider tensor.
    Ops return new tensors. Only those that take a cache, and `communicate`, mutate an argument.
    """

    name: ClassVar[str]  # for flags, logs and metrics. To decide anything, read the capabilities below.
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype  # a float type, or int8
    int8_activations: bool  # whether packed layers round each 32 inputs to 8 bits, and tables as tables.py says

    # Capabilities.
    supports_float32: ClassVar[bool] = True  # as `dtype`
    supports_int8_activations: ClassVar[bool] = True
    maps_weights: ClassVar[bool] = False  # whether it can keep its layout of them in a file, and run from there
    has_thread_pool: ClassVar[bool] = False  # of its own, with which torch's threads would compete for the cores
    # Whether steps of one token a sequence have a faster path of their own, with other sums than a prompt's.
    # Draft tokens then stay on that path if each is laid out as a sequence, on the blocks that it shares.
    has_decode_graphs: ClassVar[bool] = False
    is_emulated: bool = False  # whether an interpreter stands in for the hardware, so that times mean nothing
    is_tunable: bool = False  # whether `nybble doctor --tune` has tile settings to choose for it

    @classmethod
    @abstractmethod
    def create(cls, settings: BackendSettings) -> Self:
        """A back end of this class. The settings must be within its capabilities."""

    @property
    def detail(self) -> str:
        """The hardware path in use, for logs and metrics."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    @property
    def activation_type(self) -> str:
        """The type in which packed layers take their inputs, such as "int8" or "float16", for logs and reports."""
        return "int8" if self.int8_activations else str(self.dtype).removeprefix("torch.")

    @abstractmethod
    def load(self, weight: Weight, bias: Tensor | None = None) -> L:
        """Move a weight to the device and repack it, for `linear` and `embed`. It stays packed."""

    def load_experts(self, weight: Weight, bias: Tensor | None, num_experts: int) -> Experts[L]:
        """As `load`, for `expert_linear`. The weight is [E * N, K], and expert e has rows e * N to (e + 1) * N."""
        num_rows, num_inputs = weight.shape
        assert num_rows % num_experts == 0
        shape = (num_rows // num_experts, num_inputs)
        return Experts(stacked=self.load(weight, bias), num_experts=num_experts, shape=shape)

    def load_named(self, name: str, read: ReadLayers) -> list[L]:
        """`load` for each layer that `read` gives. A back end that has them in a file, under that name, reads none."""
        return [self.load(weight, bias) for weight, bias in read()]

    def load_named_experts(self, name: str, read: ReadExperts, num_experts: int, *, is_routed: bool) -> Experts[L]:
        """Likewise for `load_experts`. `is_routed`: they are for `expert_linear`, and not for `head_linear`."""
        weight, bias = read(range(num_experts))
        return self.load_experts(weight, bias, num_experts)

    def new_lora(self, shape: LoraShape, *, beside_packed: bool) -> LoraSlots:
        """Empty slots for `add_lora`. Beside packed layers that round their inputs, they hold 8-bit weights."""
        dtype = torch.int8 if self.int8_activations and beside_packed else self.dtype
        return LoraSlots.empty(shape, dtype, self._zeros)

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for weights that are written later."""
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def without_rounding(self, layer: L) -> L:
        """The layer, in the same memory, but exempt from `int8_activations`. It is `layer` itself if that is exempt."""
        assert not self.int8_activations
        return layer

    def with_kv_dtype(self, kv_dtype: torch.dtype) -> Self:
        """This back end, with the same threads and layers, for making KV caches of another type.

        Where `dtype` is float32, this one's `attention` works on those too.
        """
        other = copy.copy(self)
        other.kv_dtype = kv_dtype
        return other

    @abstractmethod
    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        """An empty KV cache, whose unwritten slots may hold anything, NaN included."""

    def new_latent_cache(self, num_blocks: int, latent_dim: int, rope_dim: int) -> KVCache:
        """An empty cache for `latent_attention`, with one KV head: rotary keys as its keys, latents as its values."""
        keys = self.new_kv_cache(num_blocks, 1, rope_dim).keys
        values = self.new_kv_cache(num_blocks, 1, latent_dim).values
        return KVCache(keys=keys, values=values, head_dim=latent_dim)

    def new_slot_cache(self, num_slots: int, slot_size: int, max_drafts: int) -> SlotCache:
        """Slots of a size that slots.py gives. Unwritten ones may hold anything, NaN included."""
        slots = torch.empty((num_slots, slot_size), dtype=torch.float32, device=self.device)
        return SlotCache(slots=slots, max_drafts=max_drafts)

    @abstractmethod
    def embed(self, ids: Tensor, table: L, first_id: int = 0) -> Tensor:
        """The table's rows `ids - first_id`, dequantized. An id outside the table gives zeros."""

    @abstractmethod
    def prepare(self, x: Tensor, transform: InputTransform) -> Tensor:
        """Apply the transform, whose tensors are on this device."""

    @abstractmethod
    def linear(self, x: Tensor, layer: L, *, float32: bool = False) -> Tensor:
        """x @ weight.T + bias. With `float32` the result is not rounded to `dtype`."""

    @abstractmethod
    def add_lora(self, x: Tensor, ys: Sequence[Tensor], lora: LoraSlots, token_slots: Tensor) -> Tensor:
        """The projections `ys` of x, side by side, each plus that of the token's adapter. It has the type of `ys`.

        `token_slots` is a lasting int32 buffer, of which entry t is the slot of token t, or NO_ADAPTER.
        A token with no adapter keeps its bits.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        """Choose each token's k experts from its fp32 logits. The tensors of `routing` are on this device.

        Returns the routes, [num_tokens, 2k] fp32: k distinct indices of experts, then their k weights.
        The indices are in range whatever the logits hold, NaN included.
        """

    @abstractmethod
    def expert_linear(self, x: Tensor, experts: Experts[L], routes: Tensor) -> Tensor:
        """[num_tokens, k * N]: for each token, the `linear` of each of its k experts, side by side.

        x is either [num_tokens, K], which all k read, or [num_tokens, k * K], of which each reads its own part.
        """

    @abstractmethod
    def head_linear(self, x: Tensor, heads: Experts[L]) -> Tensor:
        """[num_tokens, H * N]: each of the H parts of x, [num_tokens, H * K], times a matrix of its own.

        The matrices are dense and have no bias. `load_experts` loads them, with a head for an expert.
        """

    @abstractmethod
    def combine(self, y: Tensor, routes: Tensor) -> Tensor:
        """[num_tokens, N]: the k parts of y, [num_tokens, k * N], times their weights and summed from the first on."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """x + y, for tensors of one shape."""

    @abstractmethod
    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """x * y, for tensors of one shape."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor:
        """x times a constant, such as an embedding or residual multiplier."""

    @abstractmethod
    def scale_by_position(self, x: Tensor, positions: Tensor, *, beta: float, period: int) -> Tensor:
        """x times 1 + beta * ln(1 + position // period), as for Ministral 3's queries."""

    @abstractmethod
    def clamp(self, x: Tensor, limit: float) -> Tensor:
        """x held within +-limit. NaN stays NaN."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). The result has the type of x, so fp32 logits stay fp32."""

    @abstractmethod
    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        """The columns of x and then those of y."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, eps: float, center: bool) -> Tensor:
        """RMSNorm, or LayerNorm with `center`, over each run of len(weight) columns. weight and bias are fp32."""

    @abstractmethod
    def mean_square(self, x: Tensor, full_width: int) -> Tensor:
        """[num_tokens, 1] fp32: each row's sum of squares, over `full_width`.

        Where ranks split rows of `full_width` columns, `communicate` sums this into the whole rows' mean square.
        """

    @abstractmethod
    def split_norm(self, x: Tensor, mean_square: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        """This rank's columns of an RMSNorm: x / sqrt(mean_square + eps) * weight. weight is fp32, as wide as x."""

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation | ClampedSwiglu, times: Tensor | None = None) -> Tensor:
        """kind(x), multiplied by `times` in a gated MLP. `ClampedSwiglu` takes x as g and `times` as u."""

    @abstractmethod
    def rotary_angles(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        """[num_tokens, 2F] fp32: gain * (cos | sin) of position * frequency, for F fp32 frequencies."""

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        """Rotate channels (i, i + F) of each head for i < F. Channels from 2F on pass through."""

    @abstractmethod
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
        """Write k and v to the cache, then attend causally over it, to the last `window` positions if given.

        The cache belongs to cache group `group`, so `batch.page_tables[group]` says where positions lie in it.
        Query head h reads KV head h // (num_heads // num_kv_heads). Heads may be up to 512 wide.

        Without k and v nothing is written: an earlier layer has put this step's keys and values in the cache.
        `soft_cap` caps the scaled scores as the op of that name does. `sinks`, [num_heads] fp32, gives each head
        one more logit, which joins its softmax neither scaled nor capped and has no value vector.
        """

    @abstractmethod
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
        """Write `latent`, [num_tokens, L], and `k_rope`, [num_tokens, R], to the cache, then attend causally over it.

        All H heads read those two. A score is scale * (q_latent . latent + q_rope . k_rope), and the values are the
        latents. So q_latent and the result are [num_tokens, H * L], and q_rope is [num_tokens, H * R].
        """

    @abstractmethod
    def causal_conv(self, x: Tensor, taps: Tensor, cache: SlotCache, batch: Batch) -> Tensor:
        """A depthwise convolution along each sequence, with zeros before its start. `batch.states` names the slots.

        `taps` is [kernel_size, width] fp32. Its last row multiplies the token's own input.
        """

    @abstractmethod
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
        """The gated delta rule along each sequence, with a result as wide as v. `batch.states` names the slots.

        a and b are [num_tokens, value heads] fp32, and `decay_rates` and `dt_bias` [value heads] fp32. Consecutive
        value heads share a head of q and k, which are scaled to unit length. Each value head has an fp32 matrix S,
        [key_dim, value_dim], and for each token:

        1. S is multiplied by exp(-decay_rate * softplus(a + dt_bias)).
        2. S gains the outer product of k and sigmoid(b) * (v - S^T k).
        3. The output is S^T q / sqrt(key_dim).
        """

    @abstractmethod
    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of x that `batch.logit_rows` names. Every later op of the step works on those alone."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        """One token per row of fp32 `logits`; -1 where a row has NaN, +inf or no finite value."""

    def communicate(self, x: Tensor, collective: Callable[[Tensor], None]) -> Tensor:
        """Let `collective` overwrite x, an op's whole output, with its sum over the ranks. Returns x.

        On a GPU it only enqueues work on the current stream, so a CUDA graph can hold it.
        """
        collective(x)
        return x

    def capture(self, forward: Callable[[Batch], Tensor], buffers: Batch) -> Callable[[BatchSize], Tensor]:
        """Prepare `forward` for repeated runs on whatever `buffers` then hold.

        `forward` may compute only with this back end's ops and column slices, and returns either logit rows
        or, on a pipeline stage before the last, a row for each token. A result is valid until the next run.
        The fast back ends call `forward` once, on tensors that have shapes and no data, and replay its ops.
        Capturing may run the pass and write to `buffers` and to any KV block. All ranks of a stage capture
        together, and make the same runs in the same order.
        """
        return lambda size: forward(buffers.first(size))
