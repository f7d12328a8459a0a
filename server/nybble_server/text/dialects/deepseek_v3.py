"""The tool calls of DeepSeek V3 and R1. They have V3.1's markers, but the name follows the separator:

<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{"city": "Bern"}
```<｜tool▁call▁end｜>
"""

from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects.base import TemplateTraits
from nybble_server.text.dialects.call_sections import read_word, read_word_through
from nybble_server.text.dialects.deepseek_v31 import CALL_CLOSER, CALL_OPENER, CLOSER, OPENER, SEPARATOR, DeepSeekV31
from nybble_server.text.grammars import GrammarBuilder

_KIND = "function"
_FENCE = "```"
_JSON_FENCE = "```json"


class DeepSeekV3(DeepSeekV31):
    """A name, and then a JSON object in a code fence."""

    name = "deepseek_v3"
    after_arguments = f"\n{_FENCE}"
    between_calls = "\n"
    example = (
        f"{OPENER}{CALL_OPENER}{_KIND}{SEPARATOR}its name\n"
        f"{_JSON_FENCE}\n{{its arguments, in JSON}}\n{_FENCE}{CALL_CLOSER}{CLOSER}"
    )

    def detect(self, template: TemplateTraits) -> bool:
        return OPENER in template.source and _JSON_FENCE in template.source

    def parse_head(self, cursor: TextCursor) -> Waits[str]:
        if not (yield from read_word_through(cursor, SEPARATOR)):
            return ""
        name = yield from read_word(cursor)
        if not (yield from cursor.peek()):  # the name may be incomplete
            return ""
        yield from cursor.skip_ending([_JSON_FENCE, _FENCE])
        return name

    def head_rule(self, grammar: GrammarBuilder, name: str) -> str:
        return grammar.exactly(_KIND, SEPARATOR, f"{name}\n{_JSON_FENCE}\n")

    def spell_head(self, name: str, index: int) -> str:
        return f"{_KIND}{SEPARATOR}{name}\n{_JSON_FENCE}\n"
