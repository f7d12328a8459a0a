"""The tool calls of DeepSeek V3.1. Between `<｜tool▁calls▁begin｜>` and `<｜tool▁calls▁end｜>`, each is:

<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Bern"}<｜tool▁call▁end｜>
"""

from typing import ClassVar

from nybble_server.text.cursor import TextCursor, Waits
from nybble_server.text.dialects.base import TemplateTraits
from nybble_server.text.dialects.call_sections import SectionDialect, read_word_through
from nybble_server.text.grammars import GrammarBuilder, literal

OPENER = "<｜tool▁calls▁begin｜>"
CLOSER = "<｜tool▁calls▁end｜>"
CALL_OPENER = "<｜tool▁call▁begin｜>"
CALL_CLOSER = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"


class DeepSeekV31(SectionDialect):
    """A name and a JSON object around a separator."""

    name = "deepseek_v31"
    opener = OPENER
    closer = CLOSER
    call_opener = CALL_OPENER
    call_closer = CALL_CLOSER
    markers = (OPENER, CLOSER, CALL_OPENER, CALL_CLOSER, SEPARATOR)
    example: ClassVar[str] = f"{OPENER}{CALL_OPENER}its name{SEPARATOR}{{its arguments, in JSON}}{CALL_CLOSER}{CLOSER}"

    def detect(self, template: TemplateTraits) -> bool:
        return OPENER in template.source

    def parse_head(self, cursor: TextCursor) -> Waits[str]:
        return read_word_through(cursor, SEPARATOR)

    def head_rule(self, grammar: GrammarBuilder, name: str) -> str:
        return grammar.terminal_then(literal(name), SEPARATOR)

    def spell_head(self, name: str, index: int) -> str:
        return f"{name}{SEPARATOR}"
