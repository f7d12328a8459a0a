"""The settings of `nybble serve`. All but those of HTTP itself are also the keywords of `nybble.LLM`."""

from nybble_server.config.engine import EngineConfig, Torchrun
from nybble_server.config.generation import GenerationConfig
from nybble_server.config.http import HttpConfig
from nybble_server.config.log_settings import LogFormat, LogLevel
from nybble_server.config.lora import LoraConfig
from nybble_server.config.model import LocatedModel, ModelConfig
from nybble_server.config.speculation import SpeculativeConfig
from nybble_server.config.tls import TlsConfig

__all__ = [
    "EngineConfig",
    "GenerationConfig",
    "HttpConfig",
    "LocatedModel",
    "LogFormat",
    "LogLevel",
    "LoraConfig",
    "ModelConfig",
    "SpeculativeConfig",
    "TlsConfig",
    "Torchrun",
]
