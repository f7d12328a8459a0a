"""How the channels between a sublayer's matrices are shared out among tensor ranks."""

from dataclasses import dataclass
from typing import ClassVar


def share(count: int, num_parts: int, part: int, step: int = 1) -> range:
    """One of `num_parts` nearly equal runs of range(count), cut at multiples of `step`."""
    num_steps = -(-count // step)

    def edge(index: int) -> int:
        steps_before = -(-num_steps * index // num_parts)
        return min(count, steps_before * step)

    return range(edge(part), edge(part + 1))


@dataclass(frozen=True, slots=True)
class ChannelSplit:
    """Independent channels, such as an MLP's. They may be cut anywhere, and stand in any order."""

    width: int

    unit_name: ClassVar[str] = "MLP channels"
    unit_width: ClassVar[int] = 1

    def cut(self, num_ranks: int, rank: int, step: int = 1) -> range:
        """The rank's channels. They are cut at multiples of `step`, unless that would be very uneven."""
        if self.width < 2 * num_ranks * step:
            step = 1
        return share(self.width, num_ranks, rank, step)


@dataclass(frozen=True, slots=True)
class OrderedSplit:
    """Channels that meet values from no matrix of their sublayer. They may be cut anywhere, but keep their order."""

    width: int

    unit_name: ClassVar[str] = "channels"
    unit_width: ClassVar[int] = 1

    def cut(self, num_ranks: int, rank: int, step: int = 1) -> range:
        """The rank's channels. Its mixer must find them without knowing any matrix, so `step` is not honoured."""
        return share(self.width, num_ranks, rank)


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadSplit:
    """The channels of query heads or of KV heads. A query head stays whole, on a rank that has its KV head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    of_kv: bool = False  # whether these are the channels of keys or values, and not of queries

    unit_name: ClassVar[str] = "attention heads"

    @property
    def unit_width(self) -> int:
        return self.head_dim

    @property
    def width(self) -> int:
        return (self.num_kv_heads if self.of_kv else self.num_heads) * self.head_dim

    def cut(self, num_ranks: int, rank: int, step: int = 1) -> range:
        """The rank's channels. Heads are not cut, so `step` cannot be honoured."""
        query_heads, kv_heads = self.heads(num_ranks, rank)
        heads = kv_heads if self.of_kv else query_heads
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)

    def heads(self, num_ranks: int, rank: int) -> tuple[range, range]:
        """The rank's query heads, and its KV heads."""
        group_size = self.num_heads // self.num_kv_heads
        if num_ranks <= self.num_kv_heads:
            kv_heads = share(self.num_kv_heads, num_ranks, rank)
            return range(kv_heads.start * group_size, kv_heads.stop * group_size), kv_heads

        # Several ranks each keep a copy of one KV head, and share out its query heads.
        kv_head = rank * self.num_kv_heads // num_ranks
        team = share(num_ranks, self.num_kv_heads, kv_head)
        own = share(group_size, len(team), team.index(rank))
        first = kv_head * group_size
        return range(first + own.start, first + own.stop), range(kv_head, kv_head + 1)


Split = ChannelSplit | OrderedSplit | HeadSplit
