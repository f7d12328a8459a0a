"""HIGGS (Malinovskii et al., arXiv 2411.17525), as transformers saves it with FLUTE's packing.

    weight   int16 [N * bits / 16, K]      a code of 2 * bits for each pair of inputs, in FLUTE's tiles
    scales   [N, K / g]
    tables2  [2 ** bits, 2 ** bits, 2]     the pair that each code stands for

The weights were rotated by a Hadamard matrix. They stay so, and the layer's input is rotated to match.
"""

from dataclasses import replace

import torch
from torch import Tensor

from nybble_kernels.packing import pack_codes
from nybble_model.architecture.config import Config
from nybble_model.architecture.layout import Layout
from nybble_model.errors import NybbleError, damaged
from nybble_model.formats.grouping import Grouping
from nybble_model.formats.reader import FormatReader, Shape
from nybble_model.formats.repack import Repacked
from nybble_model.storage.tensor_store import StoredTensor, TensorStore

_HALVES = (torch.float16, torch.bfloat16)
_FIRST_PAIR = (-2.50, 0.18)  # of the standard grid at 4 bits and p = 2


class HiggsReader(FormatReader):
    packed_fields = ("tables2",)
    skippable = ("*.tables", "*.num_sms_packed")  # tables2 holds the first, and the second only tunes FLUTE

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        self._bits, self._p = settings.size("bits"), settings.size("p")
        self._group_size, self._hadamard = settings.size("group_size"), settings.size("hadamard_size", at_most=4096)
        if self._hadamard.bit_count() != 1 or self._hadamard % self._group_size:
            settings.reject("hadamard_size", "it must be a power of two and a multiple of group_size")

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        is_packed = self.is_converted(module, self.settings.strings("modules_to_not_convert"))
        return self._grouping(shape, self._p) if is_packed else None

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.tables2" not in store and store.dtype(f"{module}.weight") != torch.int16:
            return None
        bits, grouping = self._bits, self._grouping(shape, 2)
        n, k = shape[0], grouping.num_stored
        tile = self._tile(store, module, n, k)
        if n % (step := tile * (16 if bits == 3 else 16 // bits)):
            raise damaged(module, f"FLUTE packs {step} outputs at a time here, and it has {n}")
        words = store.find(f"{module}.weight", (n * bits // 16, k), (torch.int16,))
        scales = store.find(f"{module}.scales", (n, k // self._group_size), _HALVES)
        table = self._table(store.find(f"{module}.tables2", (2**bits, 2**bits, 2), _HALVES), scales)

        # At p = 1 the table lists all pairs of single weights, which the kernels look up faster one by one.
        singles = table[: 2**bits, 1]
        if self._p == 1 and not torch.equal(table, torch.cartesian_prod(singles, singles)):
            raise damaged(module, "the settings say p = 1, but its tables2 is not made of single weights")

        def codes(rows: slice) -> Tensor:
            pairs = _unpack(words.read(), bits, tile)[rows]
            if self._p == 2:
                return pack_codes(pairs, 2 * bits)
            return pack_codes(pairs >> bits | (pairs & 2**bits - 1) << bits, 2 * bits)  # the earlier one goes low

        if self._p == 1:
            grouping, table = replace(grouping, bits=bits, weights_per_code=1), singles[:, None]
        return Repacked(module, grouping, codes=codes, scales=scales.read, table=table)

    def _grouping(self, shape: Shape, p: int) -> Grouping:
        return Grouping(
            shape=shape,
            bits=p * self._bits,
            group_size=self._group_size,
            is_codebook=True,
            weights_per_code=p,
            hadamard=self._hadamard,
        )

    def _tile(self, store: TensorStore, module: str, n: int, k: int) -> int:
        """FLUTE's TileP, which follows from the kernel template that was fastest on the author's GPU."""
        tuning = self.settings.child("tune_metadata").child(module)
        if not tuning.fields:
            if f"{module}.num_sms_packed" in store:  # transformers 4.48, all of whose templates had this tile
                return 32
            raise NybbleError(
                f"config.json has no tune_metadata for {module}, without which its codes cannot be put in order.",
                "Restore the model's original config.json.",
            )
        for name, value in {"N": n, "K": k, "num_bits": self._bits, "group_size": self._group_size}.items():
            if tuning.fields.get(name, value) != value:
                tuning.reject(name, f"the model's settings call for {value}")
        period = 48 if self._bits == 4 else 12
        template = tuning.get("template_id", int, -1)
        is_wide = template % period < period // 3
        if not 0 <= template < 3 * period or (is_wide and self._bits == 3):
            tuning.reject("template_id", f"FLUTE has no such template at {self._bits} bits")
        return 64 if is_wide else 32

    def _table(self, stored: StoredTensor, scales: StoredTensor) -> Tensor:
        """The quantizer labels the table fp16 even when its bits are bf16, as the scales then are."""
        raw = stored.read().view(-1, 2)
        readings = [raw.view(dtype).float() for dtype in sorted(_HALVES, key=lambda dtype: dtype != scales.dtype)]
        if (self._bits, self._p) == (4, 2):
            for table in readings:
                if torch.allclose(table[0], torch.tensor(_FIRST_PAIR), atol=0.03):
                    return table
            self.note("The HIGGS codebook is not the standard one. It is used as it is, but may be damaged.")
        return readings[0]


def _unpack(halves: Tensor, bits: int, tile: int) -> Tensor:
    """[N * bits / 16, K] int16 -> [N, K / 2] uint8.

    Read as 32-bit words, there is a column for each pair of inputs. In a tile of rows, field j of the word in
    row c belongs to the tile's output j * tile + c.
    """
    words = halves.view(torch.int32)
    width, mask = words.shape[1], 4**bits - 1
    if bits == 3:
        # Sixteen codes take three words: first a plane with one of them for every tile, then the other two.
        first, rest = words[: len(words) // 3].view(-1, tile, width), words[len(words) // 3 :].view(-1, 2, tile, width)
        three = first, rest[:, 0], rest[:, 1]
        fields = [(three[j % 3] >> 6 * (j // 3) & mask).to(torch.uint8) for j in range(15)]
        low, middle, high = ((word >> 30 & 3).to(torch.uint8) for word in three)
        fields.append(low | middle << 2 | high << 4)
    elif bits == 4:  # each field is a byte
        fields = list(words.view(torch.uint8).view(-1, tile, width, 4).unbind(3))
    else:
        tiles = words.view(-1, tile, width)
        fields = [(tiles >> shift & mask).to(torch.uint8) for shift in range(0, 32, 2 * bits)]
    return torch.stack(fields, dim=1).view(-1, width)
