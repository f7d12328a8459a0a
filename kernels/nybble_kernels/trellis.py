"""The trellis code: how a row's symbols become small integers. docs/format.md specifies it.

A row has one symbol of `bits` bits for each input. Input k belongs to lane k % 8, and its value depends on its own
symbol s0 and on the symbols s1, s2 and s3 that precede it in its lane, which are zero before the row begins:

    value = first[i] + second[j] - center

The indices i and j have 4 bits, so each look-up is one byte shuffle on a CPU and two `prmt` on a GPU. Eight lanes give
each thread of a tensor core two whole ones.

A lane's earlier symbols choose one of several quantizers for the next weight. A search that looks ahead uses that
freedom, and loses about a third less than the best single quantizer (Marcellin and Fischer, "Trellis Coded Quantization
of Memoryless and Gauss-Markov Sources", 1990; Tseng et al., "QTIP", 2024). Lanes never restart within a row, because a
restart costs as much error as three to five further weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

LANES = 8
GROUP_STEP = 128  # group sizes are multiples of this, so that a GPU's tile has one scale


@dataclass(frozen=True, slots=True, kw_only=True)
class TrellisCode:
    """The code of one width. Its tables are part of the checkpoint format."""

    bits: int
    memory: int  # the earlier symbols of its lane that a value depends on
    value_bits: int  # first[i] + second[j] is below 2 ** value_bits. CPUs without dot instructions sum fewer faster.
    first: tuple[int, ...]  # 16 entries, none negative
    second: tuple[int, ...]

    @property
    def center(self) -> int:
        return 1 << (self.value_bits - 1)

    def indices(self, window: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The indices i and j, from the symbols s0, s1 and so on up to the code's memory."""
        s0, s1, s2 = window[:3]
        if self.bits == 2:  # one table holds enough values
            return s0 ^ window[3] ^ (s1 << 2), torch.zeros_like(s0)
        u = s0 ^ s2
        if self.bits == 3:
            return u, s1 ^ ((u << 3) & 8)
        if self.bits == 4:
            return u, s1 ^ (u & 8)
        return u >> (self.bits - 4), (s1 ^ (u << (8 - self.bits))) & 15

    def pair(self, window: Sequence[Tensor]) -> Tensor:
        """Both indices in a byte, as i + 16 * j. It is linear in the symbols, with XOR as the sum."""
        i, j = self.indices(window)
        return i | (j << 4)

    def pair_values(self) -> list[int]:
        """The value of each of the 256 pairs."""
        return [first + second - self.center for second in self.second for first in self.first]

    def subsets(self) -> Tensor:
        """The code as a search sees it, in [16, 2 ** bits] int8: s0 has the value [s1 % 16, s0 ^ the oldest symbol]."""
        return _subsets(self)

    def decode(self, symbols: Tensor, history: Tensor | None = None) -> Tensor:
        """The [N, K] fp32 values of [N, K] uint8 symbols. `history` ends with the symbols before them, if any."""
        num_earlier, num_inputs = self.memory * LANES, symbols.shape[1]
        earlier = symbols.new_zeros(len(symbols), num_earlier) if history is None else history[:, -num_earlier:]
        stream = torch.cat([earlier, symbols], dim=1)
        window = [stream[:, start : start + num_inputs] for start in range(num_earlier, -1, -LANES)]
        pairs = self.pair(window).int()
        return _pair_values(self, symbols.device).index_select(0, pairs.flatten()).view(pairs.shape)


# The tables were found by annealing, and then by hill climbing on the error of a 16-path search on Gaussian weights.
CODES = {
    code.bits: code
    for code in (
        TrellisCode(
            bits=2,
            memory=3,
            value_bits=5,
            first=(9, 14, 19, 25, 15, 29, 10, 20, 22, 17, 13, 7, 3, 22, 17, 12),
            second=(0,) * 16,
        ),
        TrellisCode(
            bits=3,
            memory=2,
            value_bits=5,
            first=(3, 7, 10, 14, 15, 10, 7, 2) + (0,) * 8,
            second=(2, 8, 11, 10, 12, 9, 14, 8, 12, 6, 2, 8, 3, 0, 5, 6),
        ),
        TrellisCode(
            bits=4,
            memory=2,
            value_bits=5,
            first=(15, 5, 11, 13, 1, 17, 7, 9, 12, 8, 20, 24, 18, 10, 14, 16),
            second=(2, 1, 2, 4, 3, 4, 5, 1, 6, 7, 6, 0, 3, 4, 3, 5),
        ),
        TrellisCode(
            bits=5,
            memory=2,
            value_bits=6,
            first=(1, 34, 12, 27, 22, 26, 41, 17, 29, 8, 20, 31, 19, 15, 23, 24),
            second=(15, 14, 0, 11, 21, 17, 19, 3, 2, 1, 13, 5, 8, 4, 6, 16),
        ),
        TrellisCode(
            bits=6,
            memory=2,
            value_bits=7,
            first=(57, 51, 70, 1, 20, 45, 33, 26, 38, 76, 64, 14, 32, 39, 58, 52),
            second=(10, 8, 14, 51, 43, 25, 22, 15, 21, 17, 6, 11, 13, 47, 36, 0),
        ),
    )
}


@cache
def _subsets(code: TrellisCode) -> Tensor:
    members = torch.arange(2**code.bits, device="cpu").expand(16, -1)
    s1 = torch.arange(16, device="cpu")[:, None] % 2**code.bits
    pairs = code.pair([members, s1, torch.zeros_like(s1), torch.zeros_like(s1)])
    return _pair_values(code, members.device)[pairs].to(torch.int8)


@cache
def _pair_values(code: TrellisCode, device: torch.device) -> Tensor:
    return torch.tensor(code.pair_values(), dtype=torch.float32, device=device)
