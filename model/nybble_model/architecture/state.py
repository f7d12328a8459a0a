"""What a sublayer keeps for a request from one step to the next."""

from dataclasses import dataclass

from nybble_model.architecture.splits import HeadSplit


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
