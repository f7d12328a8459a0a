"""The reader for each `quant_method` of another tool."""

from nybble_model.architecture.layout import Layout
from nybble_model.formats.awq import Awq
from nybble_model.formats.bitsandbytes import Bitsandbytes
from nybble_model.formats.compressed_tensors import CompressedTensors
from nybble_model.formats.fp8 import Fp8
from nybble_model.formats.gptq import Gptq
from nybble_model.formats.higgs import Higgs
from nybble_model.formats.hqq import Hqq
from nybble_model.formats.reader import Reader
from nybble_model.storage.quantization_config import Settings

_READERS: dict[str, type[Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "hqq": Hqq,
    "bitsandbytes": Bitsandbytes,
    "higgs": Higgs,
}
PACKED_FIELDS = [field for reader in _READERS.values() for field in reader.packed_fields]


def reader_for(quantization: Settings, layout: Layout) -> Reader | None:
    """The reader of the format that the settings name, or None for a dense model or one of nybble's own."""
    if quantization.method not in _READERS:
        return None
    return _READERS[quantization.method](quantization.config, layout)
