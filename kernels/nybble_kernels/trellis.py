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


# The tables were found by annealing, and chosen by the error of a beam search on Gaussian weights.
CODES = {
    code.bits: code
    for code in (
        TrellisCode(
            bits=2,
            memory=3,
            value_bits=5,
            first=(1, 12, 16, 21, 21, 31, 10, 15, 12, 6, 24, 18, 26, 19, 15, 8),
            second=(0,) * 16,
        ),
        TrellisCode(
            bits=3,
            memory=2,
            value_bits=5,
            first=(7, 18, 9, 10, 1, 12, 14, 5) + (0,) * 8,
            second=(5, 6, 9, 3, 10, 11, 0, 3, 12, 6, 2, 9, 3, 4, 7, 10),
        ),
        TrellisCode(
            bits=4,
            memory=2,
            value_bits=5,
            first=(10, 20, 8, 16, 12, 14, 4, 6, 9, 5, 15, 0, 13, 11, 17, 7),
            second=(8, 11, 3, 2, 5, 3, 4, 6, 0, 1, 9, 8, 5, 7, 4, 6),
        ),
        TrellisCode(
            bits=5,
            memory=2,
            value_bits=6,
            first=(35, 20, 29, 14, 16, 28, 26, 7, 15, 13, 22, 19, 42, 0, 21, 23),
            second=(18, 17, 13, 5, 3, 10, 8, 4, 0, 6, 9, 16, 14, 21, 12, 15),
        ),
        TrellisCode(
            bits=6,
            memory=2,
            value_bits=7,
            first=(39, 46, 34, 53, 51, 38, 32, 17, 82, 0, 61, 48, 65, 36, 44, 19),
            second=(32, 14, 35, 30, 19, 38, 0, 23, 43, 27, 28, 12, 8, 3, 24, 18),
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
