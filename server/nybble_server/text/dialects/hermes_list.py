"""Hermes's tags for a template that knows no tools. They may hold a list, which is what SmolLM2 was trained on:

<tool_call>[{"name": "weather", "arguments": {"city": "Bern"}}, {"name": "time", "arguments": {}}]</tool_call>

The prompt shows one object instead. In a list, a small model goes on to a second call and guesses the arguments that
only the first one's result can give.
"""

from collections.abc import Mapping, Sequence

from nybble_server.text.conversation import EarlierCall
from nybble_server.text.dialects import json_calls
from nybble_server.text.dialects.base import TemplateTraits
from nybble_server.text.dialects.hermes import CLOSER, OPENER, Hermes
from nybble_server.text.grammars import GrammarBuilder


class HermesList(Hermes):
    """A JSON object or a list of them between `<tool_call>` tags."""

    example = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'

    def detect(self, template: TemplateTraits) -> bool:
        return not template.reads_tools and OPENER not in template.source

    def rule_after_opener(self, grammar: GrammarBuilder, tools: Mapping[str, str], *, several: bool) -> str:
        call = json_calls.call_rule(grammar, tools)
        calls = f"{call} ({grammar.exactly(', ')} {call})*" if several else call
        as_list = f"{grammar.exactly('[')} {calls} {grammar.exactly(']', CLOSER)}"
        as_object = f"{call} {grammar.exactly(CLOSER)}"
        return grammar.one_of([as_list, as_object, super().rule_after_opener(grammar, tools, several=several)])

    def spell(self, calls: Sequence[EarlierCall]) -> str:
        return "\n".join(f"{OPENER}{json_calls.spell_call(call)}{CLOSER}" for call in calls)
