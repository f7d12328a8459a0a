"""The ops of `Backend` as data: a class for each, with its arguments and its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Activation, ClampedSwiglu, Experts, KVCache, SlotCache
from nybble_kernels.batch import Batch
from nybble_kernels.lora import LoraSlots
from nybble_kernels.routing import Routing
from nybble_kernels.transform import InputTransform


@dataclass(frozen=True, eq=False)
class Op:
    """An entry of an op list. A fused op has the ops that it stands for among its fields."""

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The new tensors that running it makes."""
        return ()

    def tensors(self) -> Iterator[Tensor]:
        """Its arguments and results that are tensors, with those of the ops inside it."""
        for field in vars(self).values():
            parts = field if isinstance(field, tuple) else (field,)
            for part in parts:
                if isinstance(part, Op):
                    yield from part.tensors()
                elif isinstance(part, Tensor):
                    yield part


@dataclass(frozen=True, eq=False, kw_only=True)
class Primitive(Op):
    """A call of the `Backend` method of the same name, which returns `out`."""

    out: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Embed(Primitive):
    """An embedding look-up."""

    ids: Tensor
    table: Any  # in the back end's own layout
    first_id: int


@dataclass(frozen=True, eq=False)
class Prepare(Primitive):
    """The input transform of a linear layer."""

    x: Tensor
    transform: InputTransform


@dataclass(frozen=True, eq=False)
class Linear(Primitive):
    """A matmul with a weight, into the dtype of `out`."""

    x: Tensor
    layer: Any  # in the back end's own layout


@dataclass(frozen=True, eq=False)
class AddLora(Primitive):
    """The low-rank products of each token's adapter, added to some projections of x."""

    x: Tensor
    ys: tuple[Tensor, ...]
    lora: LoraSlots
    token_slots: Tensor


@dataclass(frozen=True, eq=False)
class Route(Primitive):
    """The choice of each token's experts."""

    logits: Tensor
    routing: Routing


@dataclass(frozen=True, eq=False)
class ExpertLinear(Primitive):
    """A matmul with the weights of each token's experts."""

    x: Tensor
    experts: Experts[Any]
    routes: Tensor


@dataclass(frozen=True, eq=False)
class HeadLinear(Primitive):
    """A matmul of each head's channels with a matrix of its own."""

    x: Tensor
    heads: Experts[Any]


@dataclass(frozen=True, eq=False)
class Combine(Primitive):
    """The weighted sum of each token's experts."""

    y: Tensor
    routes: Tensor


@dataclass(frozen=True, eq=False)
class Add(Primitive):
    """An elementwise sum."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class Multiply(Primitive):
    """An elementwise product."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class Scale(Primitive):
    """A product with a constant."""

    x: Tensor
    factor: float


@dataclass(frozen=True, eq=False)
class ScaleByPosition(Primitive):
    """A product with a factor that grows with the token's position."""

    x: Tensor
    positions: Tensor
    beta: float
    period: int


@dataclass(frozen=True, eq=False)
class Clamp(Primitive):
    """A hard limit on magnitudes."""

    x: Tensor
    limit: float


@dataclass(frozen=True, eq=False)
class SoftCap(Primitive):
    """A smooth limit on magnitudes."""

    x: Tensor
    cap: float


@dataclass(frozen=True, eq=False)
class Concat(Primitive):
    """Two tensors side by side."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True, eq=False)
class Norm(Primitive):
    """RMSNorm or LayerNorm."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    eps: float
    center: bool


@dataclass(frozen=True, eq=False)
class MeanSquare(Primitive):
    """One rank's share of each row's mean square."""

    x: Tensor
    full_width: int


@dataclass(frozen=True, eq=False)
class SplitNorm(Primitive):
    """RMSNorm by a given mean square."""

    x: Tensor
    mean_square: Tensor
    weight: Tensor
    eps: float


@dataclass(frozen=True, eq=False)
class Activate(Primitive):
    """An activation function, which may be gated."""

    x: Tensor
    kind: Activation | ClampedSwiglu
    times: Tensor | None


@dataclass(frozen=True, eq=False)
class RotaryAngles(Primitive):
    """The cosines and sines for rotary position embedding."""

    positions: Tensor
    frequencies: Tensor
    gain: float


@dataclass(frozen=True, eq=False)
class Rotate(Primitive):
    """Rotary position embedding."""

    x: Tensor
    angles: Tensor
    head_dim: int


@dataclass(frozen=True, eq=False)
class Attention(Primitive):
    """Paged causal attention, which first writes k and v to its cache if it has them."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cache: KVCache
    batch: Batch
    group: int
    scale: float
    window: int | None
    sinks: Tensor | None = None
    soft_cap: float | None = None


@dataclass(frozen=True, eq=False)
class LatentAttention(Primitive):
    """Paged causal attention over latents that all heads share, which first writes the new ones to its cache."""

    q_latent: Tensor
    q_rope: Tensor
    latent: Tensor
    k_rope: Tensor
    cache: KVCache
    batch: Batch
    group: int
    scale: float


@dataclass(frozen=True, eq=False)
class CausalConv(Primitive):
    """A short depthwise convolution along each sequence."""

    x: Tensor
    taps: Tensor
    cache: SlotCache
    batch: Batch


@dataclass(frozen=True, eq=False)
class DeltaRule(Primitive):
    """The recurrence of a gated delta net."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    decay_rates: Tensor
    dt_bias: Tensor
    cache: SlotCache
    batch: Batch
    key_dim: int


@dataclass(frozen=True, eq=False)
class LogitRows(Primitive):
    """A gather of the rows whose logits are wanted."""

    x: Tensor
    batch: Batch


@dataclass(frozen=True, eq=False)
class Communicate(Op):
    """A collective, which overwrites x and makes no new tensor."""

    x: Tensor
    collective: Callable[[Tensor], None]
