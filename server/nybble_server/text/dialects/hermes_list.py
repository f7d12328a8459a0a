"""Hermes's tags around a list, for a template that knows no tools. It is the form that SmolLM2 was trained on:

<tool_call>[{"name": "weather", "arguments": {"city": "Bern"}}, {"name": "time", "arguments": {}}]</tool_call>
"""

from collections.abc import Mapping, Sequence

from nybble_server.text.conversation import EarlierCall
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.base import TemplateTraits
from nybble_server.text.dialects.hermes import CLOSER, OPENER, Hermes
from nybble_server.text.grammars import GrammarBuilder


class HermesList(Hermes):
    """A JSON list between `<tool_call>` tags. A model may write Hermes's own form as well."""

    example = '<tool_call>[{"name": "...", "arguments": {...}}]</tool_call>'

    def detect(self, template: TemplateTraits) -> bool:
        return not template.reads_tools and OPENER not in template.source

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        call = json_calls.call_rule(grammar, tools)
        calls = f"{call} ({grammar.exactly(', ')} {call})*" if several else call
        as_list = f"{grammar.exactly('[')} {calls} {grammar.exactly(']', CLOSER)}"
        return grammar.one_of([as_list, super().rule_after_opener(grammar, tools, several=several)])

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        objects = ", ".join(json_calls.spell_call(call) for call in calls)
        return f"{OPENER}[{objects}]{CLOSER}"
