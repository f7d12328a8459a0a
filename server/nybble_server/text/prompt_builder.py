"""Turns a conversation into a prompt's token ids, so that the chat template loses none of it."""

import bisect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from nybble_model.errors import NybbleError
from nybble_model.text.chat_template import TemplateFault
from nybble_model.text.control_tokens import ControlTokens, Mask
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.text import tool_prompt, turns
from nybble_server.text.conventions import Conventions
from nybble_server.text.conversation import Conversation, EarlierCall, Message, Tool
from nybble_server.text.template_probe import TemplateProbe

_MIN_CONTEXT_FOR_EXAMPLES = 4096  # those of tool calls take about 1,800 tokens


@dataclass(frozen=True, slots=True)
class Prompt:
    """A rendered conversation."""

    text: str
    ids: list[int]


class PromptBuilder:
    """Renders conversations for one model. It is safe to share between threads.

    A conversation that the template takes whole is rendered as transformers renders it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        conventions: Conventions,
        max_model_len: int,
        template_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._template_defaults = template_defaults or {}  # variables that a conversation may replace
        self._tokenizer = tokenizer
        self._conventions = conventions
        self._dialect = conventions.written_dialect
        self._examples = tool_prompt.examples(self._dialect) if max_model_len >= _MIN_CONTEXT_FOR_EXAMPLES else []
        self._control_tokens = ControlTokens(tokenizer, conventions.markers)
        self._probe = TemplateProbe(tokenizer, self._dialect, with_tools=False)
        self._probe_with_tools = TemplateProbe(tokenizer, self._dialect, with_tools=True)

    def build(
        self, conversation: Conversation, check_length: Callable[[str], None], *, add_special_tokens: bool
    ) -> Prompt:
        """The prompt. `check_length` raises for a text that is too long to be worth tokenizing."""
        # Templates drop the assistant's old reasoning, so only the other turns are sure to be in the prompt.
        check_length("".join(message.content for message in conversation.messages if message.role != "assistant"))
        text = self._render(conversation)
        check_length(text)

        def render_masked(mask: Mask) -> str:
            masked = _masked(conversation, mask)
            return text if masked == conversation else self._render(masked)

        return Prompt(text, self._control_tokens.encode(text, render_masked, add_special_tokens=add_special_tokens))

    def _render(self, conversation: Conversation) -> str:
        variables = self._dialect.fit_variables({**self._template_defaults, **conversation.template_variables})
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        messages = conversation.messages
        if not messages:
            return self._tokenizer.render_chat([])  # which says what is wrong
        if conversation.joins_repeated_roles:
            messages = turns.join_repeated_roles(messages)
        if variables.get("documents") and not self._conventions.template_reads_documents:
            messages = turns.add_to_system_message(messages, turns.describe_documents(variables["documents"]))
        tools = [] if conversation.tool_choice == "none" else conversation.tools
        if tools and self._conventions.template_reads_tools and not self._probe_with_tools.loses_tools():
            variables["tools"] = [tool.for_template() for tool in tools]
            tools_for_text = []
        else:
            tools_for_text = tools

        refusals = []
        probe = self._probe_with_tools if variables.get("tools") else self._probe
        may_answer = conversation.tool_choice == "auto"
        if may_answer and tools_for_text and tool_prompt.is_stuck(messages):
            tools_for_text = []  # no words stop a small model that repeats itself, but with no tools it answers
            messages = tool_prompt.ask_for_answer(messages)
        for arranged in self._arrangements(messages, tools_for_text, probe, may_answer=may_answer):
            fitted = self._dialect.fit_to_template(arranged)
            try:
                return self._tokenizer.render_chat([message.for_template() for message in fitted], **variables)
            except TemplateFault:
                raise
            except NybbleError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _arrangements(
        self, messages: list[Message], tools: list[Tool], probe: TemplateProbe, *, may_answer: bool
    ) -> Iterator[list[Message]]:
        """The turns with the least change that loses nothing, and then ever plainer ones for a template that refuses.

        `tools` are those to describe in the text. `may_answer`: the model is not forced to call one.
        """
        has_further_system = messages[0].role == "developer" or any(
            message.role in turns.SYSTEM_ROLES for message in messages[1:]
        )
        if has_further_system and probe.loses_further_system_messages():
            messages = turns.join_system_messages(messages)
        if tools and may_answer and self._examples:
            system, *others = turns.add_to_system_message(messages, tool_prompt.explain_calls(self._dialect))
            messages = [system, *self._examples, *tool_prompt.offer_tools(others, tools)]
        elif tools:
            messages = turns.add_to_system_message(messages, tool_prompt.describe_tools(tools, self._dialect))

        is_native = self._conventions.template_reads_tools and not tools
        if not is_native:
            end = len(messages) - 1 if messages[-1].role == "assistant" else len(messages)  # it may be continued
            messages = tool_prompt.fold_calls(messages[:end]) + messages[end:]
        if any(message.role == "tool" for message in messages) and probe.loses_results():
            messages = tool_prompt.results_in_text(messages)
        most_calls = max(len(message.tool_calls) for message in messages)
        if most_calls and (not is_native or probe.loses_calls(several=most_calls > 1)):
            messages = tool_prompt.calls_in_text(messages, self._dialect)

        yield _keeping_system_message(messages, probe)
        messages = turns.join_system_messages(messages)
        yield turns.alternate(_keeping_system_message(messages, probe))
        messages = tool_prompt.calls_in_text(tool_prompt.results_in_text(messages), self._dialect)
        yield turns.alternate(_keeping_system_message(messages, probe))


def drop_oldest_turns(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """The longest end of a conversation that fits, or else the shortest.

    System messages stay, a result stays with its call, and what is left begins with the request that it answers.
    """
    messages = conversation.messages
    starts = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    if not starts or fits(conversation):
        return conversation

    def from_start(start: int) -> Conversation:
        kept = [message for message in messages[:start] if message.role in turns.SYSTEM_ROLES]
        if messages[start].role != "user":
            kept += [message for message in messages[:start] if message.role == "user"][-1:]
        return replace(conversation, messages=kept + messages[start:])

    first_fitting = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(from_start(start)))
    return from_start(starts[first_fitting])


def _keeping_system_message(messages: list[Message], probe: TemplateProbe) -> list[Message]:
    if messages[0].role in turns.SYSTEM_ROLES and probe.loses_system_message(messages[-1].role):
        return turns.system_message_to_user(turns.join_system_messages(messages))
    return messages


def _masked(conversation: Conversation, mask: Mask) -> Conversation:
    """The conversation with the mask over every string that the caller gave."""
    hide = mask.hide
    messages = [
        Message(
            role=hide(message.role),
            content=hide(message.content),
            tool_calls=[
                EarlierCall(id=hide(call.id), name=hide(call.name), arguments=hide(call.arguments))
                for call in message.tool_calls
            ],
            tool_call_id=hide(message.tool_call_id),
            extras=hide(message.extras),
        )
        for message in conversation.messages
    ]
    tools = [
        replace(tool, name=hide(tool.name), description=hide(tool.description), parameters=hide(tool.parameters))
        for tool in conversation.tools
    ]
    variables = {name: hide(value) for name, value in conversation.template_variables.items()}
    return replace(conversation, messages=messages, tools=tools, template_variables=variables)
