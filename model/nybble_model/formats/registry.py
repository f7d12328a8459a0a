"""Chooses the reader for another tool's `quant_method`."""

from nybble_model.architecture.layout import Layout
from nybble_model.formats.awq import AwqReader
from nybble_model.formats.bitsandbytes import BitsandbytesReader
from nybble_model.formats.compressed_tensors import CompressedTensorsReader
from nybble_model.formats.fp8 import Fp8Reader
from nybble_model.formats.gguf import GgufReader
from nybble_model.formats.gptq import GptqReader
from nybble_model.formats.higgs import HiggsReader
from nybble_model.formats.hqq import HqqReader
from nybble_model.formats.modelopt import ModelOptReader
from nybble_model.formats.mxfp4 import Mxfp4Reader
from nybble_model.formats.reader import FormatReader
from nybble_model.formats.save_pretrained import SavePretrainedReader
from nybble_model.storage.quantization_config import GGUF, SAVE_PRETRAINED, QuantizationSettings

_READERS: dict[str, type[FormatReader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "mxfp4": Mxfp4Reader,
    "modelopt": ModelOptReader,
    "hqq": HqqReader,
    "bitsandbytes": BitsandbytesReader,
    "higgs": HiggsReader,
    GGUF: GgufReader,
    SAVE_PRETRAINED: SavePretrainedReader,
}
PACKED_FIELDS = [field for reader in _READERS.values() for field in reader.packed_fields]


def reader_for(quantization: QuantizationSettings, layout: Layout) -> FormatReader | None:
    """The reader of the format that the settings name, or None for a dense model or one with a manifest."""
    if quantization.method not in _READERS:
        return None
    return _READERS[quantization.method](quantization.config, layout)
