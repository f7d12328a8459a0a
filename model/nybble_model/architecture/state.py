"""What a sublayer keeps for a request from one step to the next."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from nybble_kernels.slots import conv_slot_size, delta_slot_size
from nybble_model.architecture.splits import HeadSplit, Split

_SLOT_ELEMENT_BYTES = 4  # recurrent state is fp32
_INT8_SCALE_BYTES = 4  # an 8-bit cache has a scale beside each head's key, and its value
_WIDTH_STEP = 16  # a back end may pad a key or a value to a multiple of this


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """A kind of state. The sublayers that keep it share a pool of blocks, and a block table for each request."""

    window: int | None  # the positions that a token attends to, its own included; None for all


@dataclass(frozen=True, slots=True, kw_only=True)
class PagedState:
    """Keys and values, in blocks of the KV cache."""

    name: str  # of the sublayer that writes it
    heads: HeadSplit
    group: CacheGroup
    is_borrowed: bool = False  # an earlier sublayer writes it, and this one only reads
    # Set under latent attention, whose one KV head has a rotary key of this width, and the latent for its value.
    rope_dim: int | None = None

    def token_bytes(self, num_ranks: int, rank: int, element_bytes: int) -> int:
        """What a tensor rank keeps for one position."""
        _, kv_heads = self.heads.heads(num_ranks, rank)
        scale_bytes = _INT8_SCALE_BYTES if element_bytes == 1 else 0
        widths = self.rope_dim or self.heads.head_dim, self.heads.head_dim  # of a key and a value
        padded = [width + -width % _WIDTH_STEP for width in widths]
        return len(kv_heads) * sum(width * element_bytes + scale_bytes for width in padded)


@dataclass(frozen=True, slots=True, kw_only=True)
class RecurrentState(ABC):
    """State of a fixed size, in a slot for each request. It cannot be rewound."""

    name: str

    @abstractmethod
    def slot_size(self, num_ranks: int, rank: int, max_drafts: int) -> int:
        """The numbers in a tensor rank's slot, with room for the inputs of draft tokens."""

    def slot_bytes(self, num_ranks: int, rank: int, max_drafts: int) -> int:
        """Of that slot."""
        return _SLOT_ELEMENT_BYTES * self.slot_size(num_ranks, rank, max_drafts)


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvState(RecurrentState):
    """The last inputs of a depthwise causal convolution. Its `name` is that of the convolution's module."""

    parts: tuple[Split, ...]  # its channels, side by side
    kernel_size: int

    @property
    def num_channels(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def weight(self) -> str:
        """The name of the convolution's tensor."""
        return f"{self.name}.weight"

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        return self.num_channels, 1, self.kernel_size

    @property
    def vectors(self) -> dict[str, int]:
        """That tensor's entry in `MixerSpec.vectors`."""
        return {self.weight: self.num_channels * self.kernel_size}

    def slot_size(self, num_ranks: int, rank: int, max_drafts: int) -> int:
        num_channels = sum(len(part.cut(num_ranks, rank)) for part in self.parts)
        return conv_slot_size(num_channels, self.kernel_size, max_drafts)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaState(RecurrentState):
    """A matrix [key_dim, value_dim] for each value head of a delta net."""

    value_heads: HeadSplit
    key_dim: int

    def slot_size(self, num_ranks: int, rank: int, max_drafts: int) -> int:
        own_heads, _ = self.value_heads.heads(num_ranks, rank)
        return delta_slot_size(len(own_heads), self.key_dim, self.value_heads.head_dim, max_drafts)


State = PagedState | RecurrentState
