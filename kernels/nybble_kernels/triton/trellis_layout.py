"""How a trellis weight's symbols and tables are arranged for the threads of a tensor core."""

# A thread multiplies inputs 2c and 2c + 1 of every eight, where c is its place among four. So it owns two whole lanes,
# and 16 steps of each in a tile. It decodes eight weights at a time, from a word with a nibble for each. Word Wp holds
# the steps of phase p, a byte for each step, with the even lane in the low nibble:
#
#   byte    3     2    1    0
#   W0     12     8    4    0
#   W1     13     9    5    1      and so on to W3
#
# The symbols one step earlier than a word's are then simply the word before it. For W0, that is W3 moved up by a byte,
# with the last byte of the previous tile's W3 below it.
#
#   planes  [1 + tiles * bits, N, 4] int32: the tail of the tile before the first, then each tile's words and its tail
#
#   bits  planes of a tile             where the other bits are
#    2    head tail                    phases 0 and 1 are in the upper two bits of the nibbles of W2 and W3
#    3    W1 head tail                 phase 0 is in the top bits of the nibbles of W1, W2 and W3
#    4    W0 W1 head tail
#    5    W0 W1 E head tail            bit p of E's nibbles is bit 4 of s0 ^ s2 at phase p
#    6    W0 W1 E0 E1 head tail        pairs of bits, likewise: E0 for phases 0 and 1, and E1 for 2 and 3
#
# The head holds the low halves of W2 and W3, and the tail their high halves. So one word is all that a tile needs of
# the one before it, and a split of K may start at any tile.
#
# At 5 and 6 bits, the index j mixes low bits of s0 ^ s2 into high bits of s1. Even and odd phases therefore order a
# nibble's bits differently, so that those meet without a shift, and each has the tables in its own order.

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.packing import BLOCK, ceil_div, row_chunks, unpack_codes
from nybble_kernels.trellis import GROUP_STEP, LANES, TrellisCode
from nybble_kernels.weights import TrellisWeight

THREADS_PER_ROW = LANES // 2
_TILE = GROUP_STEP
_IN_ORDER = (0, 1, 2, 3)
# The place in a nibble of each of a symbol's low four bits, at even phases and at odd ones.
_PLACES = {5: ((0, 2, 3, 1), (1, 2, 3, 0)), 6: (_IN_ORDER, (2, 3, 0, 1))}


def table_words(code: TrellisCode) -> tuple[int, ...]:
    """The tables as the kernel indexes them, four entries a word: `first` and `second` of even phases, then of odd."""
    places = _PLACES.get(code.bits, (_IN_ORDER, _IN_ORDER))
    num_extra = max(0, code.bits - 4)
    words: list[int] = []
    for own, other in (places, places[::-1]):
        # The bits above the nibble stand in for the low ones that i drops, and j is ordered as s1 is.
        words += _arranged(code.first, own[num_extra:] + own[:num_extra])
        words += _arranged(code.second, other)
    return tuple(words)


def repack_symbols(weight: TrellisWeight, device: torch.device, chunk_weights: int) -> Tensor:
    """The planes drawn above, made from `chunk_weights` weights at a time."""
    bits, num_tiles = weight.bits, ceil_div(weight.num_inputs, _TILE)
    planes = torch.empty((1 + num_tiles * bits, weight.shape[0], THREADS_PER_ROW), dtype=torch.int32, device=device)
    for rows in row_chunks(weight.shape, chunk_weights):
        symbols = unpack_codes(weight.codes[rows].to(device), bits, weight.num_inputs)
        symbols = pad(symbols, (_TILE, num_tiles * _TILE - weight.num_inputs))  # with a tile before the first
        if weight.history is not None:
            symbols[:, _TILE - BLOCK : _TILE] = unpack_codes(weight.history[rows].to(device), bits, BLOCK)
        planes[:, rows] = _to_planes(symbols, bits)[bits - 1 :]
    return planes


def _to_planes(symbols: Tensor, bits: int) -> Tensor:
    """[rows, tiles * 128] uint8 -> [tiles * bits, rows, 4] int32."""
    nibbles = torch.stack(_to_nibbles(symbols, bits), dim=2)  # [rows, tiles, word, byte, lane]
    octets = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    head_and_tail = torch.unflatten(octets[:, :, -2:], 3, (2, 2)).transpose(2, 3).flatten(3, 4)
    octets = torch.cat([octets[:, :, :-2], head_and_tail], dim=2)
    return octets.permute(1, 2, 0, 4, 3).contiguous().view(torch.int32).flatten(0, 1)[..., 0]


def _to_nibbles(symbols: Tensor, bits: int) -> list[Tensor]:
    """The [rows, tiles, byte, lane] nibbles of each of a tile's words, ending with W2 and W3."""
    phases = _by_phase(symbols)
    if bits == 2:
        return [phases[2] | phases[0] << 2, phases[3] | phases[1] << 2]
    if bits == 3:
        return [phase | (phases[0] >> bit & 1) << 3 for bit, phase in enumerate(phases[1:])]
    if bits == 4:
        return phases

    low = [_spread(phase, _PLACES[bits][p % 2]) for p, phase in enumerate(phases)]
    two_steps_earlier = pad(symbols, (2 * LANES, -2 * LANES))
    high = _by_phase((symbols ^ two_steps_earlier) >> 4)
    extra = [_spread_phases(high, 1)] if bits == 5 else [_spread_phases(high[:2], 2), _spread_phases(high[2:], 2)]
    return [*low[:2], *extra, *low[2:]]


def _by_phase(symbols: Tensor) -> list[Tensor]:
    return list(symbols.reshape(len(symbols), -1, 4, 4, LANES).unbind(3))


def _spread(symbols: Tensor, places: tuple[int, ...]) -> Tensor:
    """Nibbles with the symbols' low bits at those places."""
    nibbles = torch.zeros_like(symbols)
    for bit, place in enumerate(places):
        nibbles |= (symbols >> bit & 1) << place
    return nibbles


def _spread_phases(fields: list[Tensor], width: int) -> Tensor:
    """Nibbles with those fields side by side, the first lowest."""
    nibbles = torch.zeros_like(fields[0])
    for index, field in enumerate(fields):
        nibbles |= field << index * width
    return nibbles


def _arranged(table: tuple[int, ...], places: tuple[int, ...]) -> list[int]:
    """The words of a table for indices whose bits lie at those places."""
    assert max(table) < 128  # or `prmt` would read an entry's top bit as a sign
    entries = bytearray(16)
    for index, entry in enumerate(table):
        entries[sum((index >> bit & 1) << place for bit, place in enumerate(places))] = entry
    return [int.from_bytes(entries[start : start + 4], "little") for start in range(0, 16, 4)]
