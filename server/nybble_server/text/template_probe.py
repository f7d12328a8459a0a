"""Finds out what a chat template would leave out of a prompt, by rendering small conversations."""

from dataclasses import replace

from nybble_model.errors import NybbleError
from nybble_model.text.chat_template import TemplateFault
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text.conversation import EarlierCall, Message, Tool
from nybble_server.text.dialects.base import Dialect

_WORD = "quokka"  # no template has it, so it can be counted in a prompt
_USER = Message(role="user", content="Hello")
_ASSISTANT = Message(role="assistant", content="Hello")
_SYSTEM = Message(role="system", content=_WORD)
_TOOL = Tool(name="greet", description="Greets.", parameters={}, strict=False)
_CALL = EarlierCall(id="abcdefghi", name=_TOOL.name, arguments={})
_CALLING = Message(role="assistant", content="", tool_calls=[_CALL])
_RESULT = Message(role="tool", content="Hello", tool_call_id=_CALL.id, extras={"name": _TOOL.name})
_TURNS_ENDING_WITH = {"system": [], "assistant": [_USER, _ASSISTANT], "tool": [_USER, _CALLING, _RESULT]}


class TemplateProbe:
    """Answers questions about a template as it renders with tools, or without. Each is tried once, when it is asked.

    Where the template refuses a sample, nothing is known to be lost, unless the method says otherwise.
    """

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, *, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._tools = [_TOOL] if with_tools else []
        self._counts: dict[str, int | None] = {}

    def loses_system_message(self, last_role: str) -> bool:
        """Whether it drops or refuses a first system message. Mistral's keep it only if the user speaks last."""
        turns = _TURNS_ENDING_WITH.get(last_role, [_USER])
        count = self._count([_SYSTEM, *turns])
        if count is None:
            return self._count(turns or [_USER]) is not None
        return count == 0

    def loses_further_system_messages(self) -> bool:
        """Whether it drops or refuses any of several system and developer messages, early or late."""
        developer = replace(_SYSTEM, role="developer")
        count = self._count([_SYSTEM, developer, _SYSTEM, _USER, _ASSISTANT, developer, _SYSTEM, _USER])
        return count is None or count < 5

    def loses_tools(self) -> bool:
        """Whether it drops the definitions of tools."""
        return self._count([_USER], [replace(_TOOL, description=_WORD)]) == 0

    def loses_calls(self, *, several: bool) -> bool:
        """Whether it drops the last call of a turn that has one, or `several`."""
        last = replace(_CALL, id="bcdefghij", arguments={"word": _WORD})
        calls = [_CALL, last] if several else [last]
        results = [replace(_RESULT, tool_call_id=call.id) for call in calls]
        return self._count([_USER, replace(_CALLING, tool_calls=calls), *results]) == 0

    def loses_results(self) -> bool:
        """Whether it drops the results of calls."""
        return self._count([_USER, _CALLING, replace(_RESULT, content=_WORD)]) == 0

    def _count(self, messages: list[Message], tools: list[Tool] | None = None) -> int | None:
        """How often the word is in the prompt, or None if the template refuses."""
        turns = [message.for_template() for message in self._dialect.fit_to_template(messages)]
        definitions = [tool.for_template() for tool in tools or self._tools] or None
        key = repr((turns, definitions))
        if key not in self._counts:
            try:
                prompt = self._tokenizer.render_chat(turns, tools=definitions, add_generation_prompt=True)
                self._counts[key] = prompt.count(_WORD)
            except TemplateFault:
                raise
            except NybbleError:
                self._counts[key] = None
        return self._counts[key]
