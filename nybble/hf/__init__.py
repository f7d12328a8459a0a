"""The plug-in for transformers. Importing it lets `from_pretrained` open nybble checkpoints, and quantize at load."""

from transformers.quantizers import register_quantization_config, register_quantizer

from nybble.hf.config import NybbleConfig
from nybble.hf.quantizer import NybbleQuantizer
from nybble_model.storage.manifest import QUANT_METHOD

__all__ = ["NybbleConfig"]

register_quantization_config(QUANT_METHOD)(NybbleConfig)
register_quantizer(QUANT_METHOD)(NybbleQuantizer)
