"""The block types of GGUF: the bits of each, and their unpacking and packing.

A row of K weights is a run of whole blocks. Every type is a case of one formula,

    weight = d * sub_scale * level(code) - dmin * sub_min

where a block has `d` and perhaps `dmin`, and each of its groups may have the integers `sub_scale` and `sub_min`.
A level is the code less the type's `zero`, or an entry of its `table`.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of E2M1
_MXFP4_BIAS = 128  # of its exponent: one more than E8M0's, since the table is doubled


@dataclass(frozen=True, slots=True)
class Plane:
    """Some bits of each of a block's integers, in the bytes from `start` to `stop`.

    The bytes come in runs. Byte i of a run holds the integers i, i + run, i + 2 * run and so on, from its lowest bits.
    """

    start: int
    stop: int
    bits: int
    run: int

    def unpack(self, blocks: Tensor) -> Tensor:
        """[num_blocks, count] uint8, from blocks [num_blocks, nbytes]."""
        runs = blocks[:, self.start : self.stop].reshape(len(blocks), -1, self.run)
        parts = [(runs >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)]
        return torch.stack(parts, dim=2).flatten(1)

    def pack(self, values: Tensor, blocks: Tensor) -> None:
        """Write the lowest bits of `values` into `blocks`."""
        parts = (values & (2**self.bits - 1)).reshape(len(blocks), -1, 8 // self.bits, self.run)
        runs = torch.zeros_like(parts[:, :, 0])
        for index, part in enumerate(parts.unbind(2)):
            runs |= part << (index * self.bits)
        blocks[:, self.start : self.stop] = runs.flatten(1)


@dataclass(frozen=True, slots=True)
class Integers:
    """A block's codes or sub-scales, put together from planes, the lowest bits first."""

    planes: tuple[Plane, ...]
    flips_top_bit: bool = False  # which turns two's complement into an offset binary number, and back

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    def unpack(self, blocks: Tensor) -> Tensor:
        """[num_blocks, count] uint8."""
        values = self.planes[0].unpack(blocks)
        shift = self.planes[0].bits
        for plane in self.planes[1:]:
            values |= plane.unpack(blocks) << shift
            shift += plane.bits
        return values ^ 0x80 if self.flips_top_bit else values

    def pack(self, values: Tensor, blocks: Tensor) -> None:
        """Write uint8 `values` into `blocks`."""
        if self.flips_top_bit:
            values = values ^ 0x80
        for plane in self.planes:
            plane.pack(values, blocks)
            values = values >> plane.bits


@dataclass(frozen=True, slots=True)
class PairedScales:
    """The sub-scales and sub-minimums of a type that has both, which share the bytes from `start`.

    4 bits   16 groups, a byte each, with the scale in its low half.
    6 bits   8 groups in 12 bytes. Bytes 0-3 hold the first four scales and bytes 4-7 the first four minimums. The
             others have their low bits in the halves of bytes 8-11, and their top bits in the spare ones of bytes 0-7.
    """

    start: int
    bits: Literal[4, 6]

    def unpack(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and the minimums, each [num_blocks, groups] uint8."""
        if self.bits == 4:
            pairs = blocks[:, self.start : self.start + 16]
            return pairs & 15, pairs >> 4
        scales, mins, rest = blocks[:, self.start : self.start + 12].chunk(3, dim=1)
        later_scales = (rest & 15) | (scales >> 6 << 4)
        later_mins = (rest >> 4) | (mins >> 6 << 4)
        return torch.cat([scales & 63, later_scales], dim=1), torch.cat([mins & 63, later_mins], dim=1)

    def pack(self, scales: Tensor, mins: Tensor, blocks: Tensor) -> None:
        """Write uint8 scales and minimums into `blocks`."""
        if self.bits == 4:
            blocks[:, self.start : self.start + 16] = scales | (mins << 4)
            return
        first = [values[:, :4] | (values[:, 4:] >> 4 << 6) for values in (scales, mins)]
        rest = (scales[:, 4:] & 15) | (mins[:, 4:] << 4)
        blocks[:, self.start : self.start + 12] = torch.cat([*first, rest], dim=1)


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockType:
    """One quantized type, under ggml's name for it."""

    name: str
    block_size: int  # weights
    nbytes: int  # of a block
    group_size: int  # weights that share a scale
    codes: Integers
    d_at: int  # the byte at which `d` starts
    dmin_at: int | None = None
    sub_scales: Integers | PairedScales | None = None  # Integers are signed, and stored with half their range added
    table: tuple[int, ...] | None = None
    has_exponent: bool = False  # `d` is a power of two in one byte, and not an fp16

    @property
    def bits(self) -> int:
        """Of one code."""
        return self.codes.bits

    @property
    def zero(self) -> int:
        """The code of level 0, in a type without a table."""
        return 2 ** (self.bits - 1) if self.dmin_at is None else 0

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.block_size

    def row_bytes(self, num_inputs: int) -> int:
        """The size of a row, whose length must be a multiple of `block_size`."""
        return num_inputs // self.block_size * self.nbytes


def _integers(*planes: tuple[int, int, int, int], signed: bool = False) -> Integers:
    return Integers(tuple(Plane(*plane) for plane in planes), flips_top_bit=signed)


def _small(name: str, nbytes: int, codes: Integers, dmin_at: int | None = None) -> BlockType:
    return BlockType(name=name, block_size=32, nbytes=nbytes, group_size=32, codes=codes, d_at=0, dmin_at=dmin_at)


# A plane is (start, stop, bits, run).
_TYPES = (
    _small("Q4_0", 18, _integers((2, 18, 4, 16))),
    _small("Q4_1", 20, _integers((4, 20, 4, 16)), dmin_at=2),
    _small("Q5_0", 22, _integers((6, 22, 4, 16), (2, 6, 1, 1))),
    _small("Q5_1", 24, _integers((8, 24, 4, 16), (4, 8, 1, 1)), dmin_at=2),
    _small("Q8_0", 34, _integers((2, 34, 8, 32), signed=True)),
    BlockType(
        name="Q2_K",
        block_size=256,
        nbytes=84,
        group_size=16,
        codes=_integers((16, 80, 2, 32)),
        sub_scales=PairedScales(0, bits=4),
        d_at=80,
        dmin_at=82,
    ),
    BlockType(
        name="Q3_K",
        block_size=256,
        nbytes=110,
        group_size=16,
        codes=_integers((32, 96, 2, 32), (0, 32, 1, 32)),
        sub_scales=_integers((96, 104, 4, 8), (104, 108, 2, 4)),
        d_at=108,
    ),
    BlockType(
        name="Q4_K",
        block_size=256,
        nbytes=144,
        group_size=32,
        codes=_integers((16, 144, 4, 32)),
        sub_scales=PairedScales(4, bits=6),
        d_at=0,
        dmin_at=2,
    ),
    BlockType(
        name="Q5_K",
        block_size=256,
        nbytes=176,
        group_size=32,
        codes=_integers((48, 176, 4, 32), (16, 48, 1, 32)),
        sub_scales=PairedScales(4, bits=6),
        d_at=0,
        dmin_at=2,
    ),
    BlockType(
        name="Q6_K",
        block_size=256,
        nbytes=210,
        group_size=16,
        codes=_integers((0, 128, 4, 64), (128, 192, 2, 32)),
        sub_scales=_integers((192, 208, 8, 16), signed=True),
        d_at=208,
    ),
    BlockType(
        name="IQ4_NL",
        block_size=32,
        nbytes=18,
        group_size=32,
        codes=_integers((2, 18, 4, 16)),
        d_at=0,
        table=_IQ4_TABLE,
    ),
    BlockType(
        name="IQ4_XS",
        block_size=256,
        nbytes=136,
        group_size=32,
        codes=_integers((8, 136, 4, 16)),
        sub_scales=_integers((4, 8, 4, 1), (2, 4, 2, 1)),
        d_at=0,
        table=_IQ4_TABLE,
    ),
    BlockType(
        name="MXFP4",
        block_size=32,
        nbytes=17,
        group_size=32,
        codes=_integers((1, 17, 4, 16)),
        d_at=0,
        table=_FP4_TABLE,
        has_exponent=True,
    ),
)
BLOCK_TYPES = {block_type.name: block_type for block_type in _TYPES}
DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True, slots=True, kw_only=True)
class Blocks:
    """A matrix [N, K] of one block type, with its fields apart. B counts a row's blocks, and G its groups."""

    type: BlockType
    codes: Tensor  # [N, K] uint8, below 2 ** bits
    d: Tensor  # [N, B] fp32, whose values fp16 holds, or for MXFP4 powers of two
    dmin: Tensor | None = None  # [N, B] likewise. For Q4_1 and Q5_1 it is minus the stored `m`.
    sub_scales: Tensor | None = None  # [N, G] int8
    sub_mins: Tensor | None = None  # [N, G] int8

    @classmethod
    def unpack(cls, block_type: BlockType, data: Tensor) -> "Blocks":
        """From one or more rows of a file, as [N, row_bytes] uint8."""
        num_rows = len(data)
        blocks = data.reshape(-1, block_type.nbytes)
        sub_scales = sub_mins = dmin = None
        if isinstance(block_type.sub_scales, PairedScales):
            pair = block_type.sub_scales.unpack(blocks)
            sub_scales, sub_mins = (values.to(torch.int8).reshape(num_rows, -1) for values in pair)
        elif block_type.sub_scales is not None:
            signed = block_type.sub_scales.unpack(blocks).short() - 2 ** (block_type.sub_scales.bits - 1)
            sub_scales = signed.to(torch.int8).reshape(num_rows, -1)
        if block_type.has_exponent:
            d = torch.exp2(blocks[:, block_type.d_at].float() - _MXFP4_BIAS)
        else:
            d = _read_half(blocks, block_type.d_at)
        if block_type.dmin_at is not None:
            dmin = _read_half(blocks, block_type.dmin_at).reshape(num_rows, -1)
            dmin = -dmin if sub_mins is None else dmin
        codes = block_type.codes.unpack(blocks).reshape(num_rows, -1)
        d = d.reshape(num_rows, -1)
        return cls(type=block_type, codes=codes, d=d, dmin=dmin, sub_scales=sub_scales, sub_mins=sub_mins)

    def pack(self) -> Tensor:
        """The rows as a file holds them: [N, row_bytes] uint8."""
        block_type = self.type
        num_blocks = self.d.numel()
        blocks = self.codes.new_zeros(num_blocks, block_type.nbytes)
        block_type.codes.pack(self.codes.reshape(num_blocks, -1), blocks)
        if isinstance(block_type.sub_scales, PairedScales):
            assert self.sub_scales is not None and self.sub_mins is not None
            scales, mins = (each.to(torch.uint8).reshape(num_blocks, -1) for each in (self.sub_scales, self.sub_mins))
            block_type.sub_scales.pack(scales, mins, blocks)
        elif block_type.sub_scales is not None:
            assert self.sub_scales is not None
            unsigned = self.sub_scales.short() + 2 ** (block_type.sub_scales.bits - 1)
            block_type.sub_scales.pack(unsigned.to(torch.uint8).reshape(num_blocks, -1), blocks)
        if block_type.has_exponent:
            blocks[:, block_type.d_at] = (self.d.log2().round() + _MXFP4_BIAS).clamp(0, 254).flatten()
        else:
            _write_half(self.d, blocks, block_type.d_at)
        if block_type.dmin_at is not None:
            assert self.dmin is not None
            _write_half(-self.dmin if self.sub_mins is None else self.dmin, blocks, block_type.dmin_at)
        return blocks.view(len(self.codes), -1)

    def scales(self) -> Tensor:
        """[N, G] fp32: d * sub_scale."""
        return _per_group(self.d, self.sub_scales)

    def mins(self) -> Tensor | None:
        """[N, G] fp32: dmin * sub_min, which is subtracted. None if the type has none."""
        return None if self.dmin is None else _per_group(self.dmin, self.sub_mins)

    def dequantize(self) -> Tensor:
        """The values, as [N, K] fp32."""
        if self.type.table is None:
            levels = self.codes.float() - self.type.zero
        else:
            levels = torch.tensor(self.type.table, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        values = torch.unflatten(levels, 1, (-1, self.type.group_size)) * self.scales()[..., None]
        mins = self.mins()
        if mins is not None:
            values -= mins[..., None]
        return values.flatten(1)


def _per_group(per_block: Tensor, integers: Tensor | None) -> Tensor:
    if integers is None:
        return per_block.float()
    by_block = torch.unflatten(integers, 1, (per_block.shape[1], -1))
    return (by_block * per_block.float()[..., None]).flatten(1)


def _read_half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].flatten().clone().view(torch.float16).float()


def _write_half(values: Tensor, blocks: Tensor, start: int) -> None:
    blocks[:, start : start + 2] = values.half().contiguous().view(-1).view(torch.uint8).view(-1, 2)
