"""Reads HIGGS checkpoints (Malinovskii et al., arXiv 2411.17525), as transformers saves them with FLUTE's packing.

    weight   int16 [N * bits / 16, K]      a code of 2 * bits for each pair of inputs, in FLUTE's tiles
    scales   [N, K / g]
    tables2  [2 ** bits, 2 ** bits, 2]     the pair that each code stands for

The weights were rotated by a Hadamard matrix. They stay so, and the layer's input is rotated to match.
"""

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
    """The reader for `quant_method: higgs`."""

    packed_fields = ("tables2",)
    skippable = ("*.tables", "*.num_sms_packed")  # tables2 holds the first, and the second only tunes FLUTE

    def __init__(self, settings: Config, layout: Layout) -> None:
        super().__init__(settings, layout)
        self._bits = settings.size("bits")  # of one weight
        self._weights_per_code = settings.size("p")
        self._group_size = settings.size("group_size")
        self._hadamard = settings.size("hadamard_size", at_most=4096)
        if self._hadamard.bit_count() != 1 or self._hadamard % self._group_size:
            settings.reject("hadamard_size", "it must be a power of two and a multiple of group_size")

    def expect(self, module: str, shape: Shape) -> Grouping | None:
        if not self.is_converted(module, self.settings.strings("modules_to_not_convert")):
            return None
        return self._grouping(shape)

    def find(self, store: TensorStore, module: str, shape: Shape) -> Repacked | None:
        if f"{module}.tables2" not in store and store.dtype(f"{module}.weight") != torch.int16:
            return None
        bits = self._bits
        grouping = self._grouping(shape)
        num_outputs, num_stored = shape[0], grouping.num_stored
        tile = self._tile(store, module, num_outputs, num_stored)
        fields_per_tile = 16 if bits == 3 else 16 // bits
        if num_outputs % (tile * fields_per_tile):
            reason = f"FLUTE packs {tile * fields_per_tile} outputs at a time here, and it has {num_outputs}"
            raise damaged(module, reason)
        words = store.find(f"{module}.weight", (num_outputs * bits // 16, num_stored), (torch.int16,))
        scales = store.find(f"{module}.scales", (num_outputs, num_stored // self._group_size), _HALVES)
        table = self._read_table(store.find(f"{module}.tables2", (2**bits, 2**bits, 2), _HALVES), scales)

        if self._weights_per_code == 1:
            # The table then lists all pairs of single weights, which the kernels look up faster one by one.
            singles = table[: 2**bits, 1]
            if not torch.equal(table, torch.cartesian_prod(singles, singles)):
                raise damaged(module, "the settings say p = 1, but its tables2 is not made of single weights")
            table = singles[:, None]

        def read_codes(rows: slice) -> Tensor:
            pairs = _unpack_flute(words.read(), bits, tile)[rows]
            if self._weights_per_code == 1:  # in a bit stream, the earlier of two codes is the lower
                earlier, later = pairs >> bits, pairs & (2**bits - 1)
                pairs = earlier | later << bits
            return pack_codes(pairs, 2 * bits)

        return Repacked(module, grouping, codes=read_codes, scales=scales.read, table=table)

    def _grouping(self, shape: Shape) -> Grouping:
        return Grouping(
            shape=shape,
            bits=self._weights_per_code * self._bits,
            group_size=self._group_size,
            is_codebook=True,
            weights_per_code=self._weights_per_code,
            hadamard=self._hadamard,
        )

    def _tile(self, store: TensorStore, module: str, num_outputs: int, num_stored: int) -> int:
        """FLUTE's TileP, which follows from the kernel template that was fastest on the author's GPU."""
        tuning = self.settings.child("tune_metadata").child(module)
        if not tuning.fields:
            if f"{module}.num_sms_packed" in store:  # transformers 4.48, all of whose templates had this tile
                return 32
            raise NybbleError(
                f"config.json has no tune_metadata for {module}, without which its codes cannot be put in order.",
                "Restore the model's original config.json.",
            )
        expected = {"N": num_outputs, "K": num_stored, "num_bits": self._bits, "group_size": self._group_size}
        for name, value in expected.items():
            if tuning.fields.get(name, value) != value:
                tuning.reject(name, f"the model's settings call for {value}")
        # FLUTE numbers its templates in three equal runs. The first third of each run has the wide tile.
        run_length = 48 if self._bits == 4 else 12
        template = tuning.get("template_id", int, -1)
        is_wide = template % run_length < run_length // 3
        if not 0 <= template < 3 * run_length or (is_wide and self._bits == 3):
            tuning.reject("template_id", f"FLUTE has no such template at {self._bits} bits")
        return 64 if is_wide else 32

    def _read_table(self, stored: StoredTensor, scales: StoredTensor) -> Tensor:
        """[4 ** bits, 2] fp32. The quantizer labels the table fp16 even when its bits are bf16, as the scales are."""
        raw = stored.read().view(-1, 2)
        likelier, other = raw.view(torch.float16).float(), raw.view(torch.bfloat16).float()
        if scales.dtype == torch.bfloat16:
            likelier, other = other, likelier
        if self._bits == 4 and self._weights_per_code == 2:
            for table in (likelier, other):
                if torch.allclose(table[0], torch.tensor(_FIRST_PAIR), atol=0.03):
                    return table
            self.note("The HIGGS codebook is not the standard one. It is used as it is, but may be damaged.")
        return likelier


def _unpack_flute(halves: Tensor, bits: int, tile: int) -> Tensor:
    """The [N, K / 2] uint8 codes in FLUTE's [N * bits / 16, K] int16.

    Read as 32-bit words, there is a column for each pair of inputs. In a tile of rows, field j of the word in
    row c belongs to the tile's output j * tile + c.
    """
    words = halves.view(torch.int32)
    num_pairs = words.shape[1]
    if bits == 4:  # each field is a byte
        fields = list(words.view(torch.uint8).view(-1, tile, num_pairs, 4).unbind(3))
    elif bits == 3:
        fields = _six_bit_fields(words, tile)
    else:
        tiles = words.view(-1, tile, num_pairs)
        fields = [((tiles >> shift) & 0xF).to(torch.uint8) for shift in range(0, 32, 4)]
    return torch.stack(fields, dim=1).view(-1, num_pairs)


def _six_bit_fields(words: Tensor, tile: int) -> list[Tensor]:
    """Sixteen codes take three words: first a plane with one of them for every tile, then the other two.

    The words take turns at the first fifteen codes, and the last is made of their top two bits.
    """
    num_pairs = words.shape[1]
    first = words[: len(words) // 3].view(-1, tile, num_pairs)
    rest = words[len(words) // 3 :].view(-1, 2, tile, num_pairs)
    planes = first, rest[:, 0], rest[:, 1]
    fields = []
    for shift in range(0, 30, 6):
        fields += [((plane >> shift) & 0x3F).to(torch.uint8) for plane in planes]
    low, middle, high = (((plane >> 30) & 3).to(torch.uint8) for plane in planes)
    fields.append(low | middle << 2 | high << 4)
    return fields
