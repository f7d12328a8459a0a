"""The syntaxes in which models write tool calls, a file each.

To add one, subclass `base.Dialect` in a new file and list it here.
"""

from nybble_server.text.dialects.base import Dialect
from nybble_server.text.dialects.hermes import Hermes
from nybble_server.text.dialects.hermes_list import HermesList
from nybble_server.text.dialects.llama3_json import Llama3Json
from nybble_server.text.dialects.mistral_args import MistralArgs
from nybble_server.text.dialects.mistral_list import MistralList

# The first that recognises a template is chosen, so a syntax comes before any other that it borrows markers from.
DIALECTS: list[Dialect] = [MistralArgs(), MistralList(), Llama3Json(), HermesList(), Hermes()]

# For forced calls in an unknown syntax: a grammar holds any model to it.
DEFAULT_DIALECT: Dialect = Hermes()
