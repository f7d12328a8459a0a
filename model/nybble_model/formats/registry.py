"""The reader for each `quant_method` of another tool."""

from nybble_model.formats.awq import Awq
from nybble_model.formats.bitsandbytes import Bitsandbytes
from nybble_model.formats.compressed_tensors import CompressedTensors
from nybble_model.formats.fp8 import Fp8
from nybble_model.formats.gptq import Gptq
from nybble_model.formats.higgs import Higgs
from nybble_model.formats.hqq import Hqq
from nybble_model.formats.reader import Reader

READERS: dict[str, type[Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "hqq": Hqq,
    "bitsandbytes": Bitsandbytes,
    "higgs": Higgs,
}
