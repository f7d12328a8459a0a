"""The syntaxes in which models write tool calls, a file each.

To add one, subclass `base.Dialect` in a new file and list it here.
"""

from nybble_server.text.dialects.base import Dialect
from nybble_server.text.dialects.deepseek_v3 import DeepSeekV3
from nybble_server.text.dialects.deepseek_v31 import DeepSeekV31
from nybble_server.text.dialects.gemma4 import Gemma4
from nybble_server.text.dialects.glm import Glm45, Glm47
from nybble_server.text.dialects.harmony import Harmony
from nybble_server.text.dialects.hermes import Hermes
from nybble_server.text.dialects.hermes_list import HermesList
from nybble_server.text.dialects.kimi_k2 import KimiK2
from nybble_server.text.dialects.lfm2 import Lfm2
from nybble_server.text.dialects.llama3_json import Llama3Json
from nybble_server.text.dialects.mistral_args import MistralArgs
from nybble_server.text.dialects.mistral_list import MistralList
from nybble_server.text.dialects.qwen_xml import QwenXml

# The first that recognises a template is chosen, so a syntax comes before any other that it borrows markers from.
DIALECTS: list[Dialect] = [
    Harmony(),
    Gemma4(),
    DeepSeekV3(),
    DeepSeekV31(),
    KimiK2(),
    Glm45(),
    Glm47(),
    QwenXml(),
    MistralArgs(),
    MistralList(),
    Llama3Json(),
    HermesList(),
    Hermes(),
    Lfm2(),
]

# For forced calls in an unknown syntax: a grammar holds any model to it.
DEFAULT_DIALECT: Dialect = Hermes()
