"""Turns a conversation with its tools into a prompt, a grammar and a parser for the answer."""

import hashlib
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nybble_server.api.protocols.body import ChatBody, Conversation, Json, Message, Tool, ToolCall, join_text
from nybble_server.engine.sampling_params import RequestError
from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.conventions import HERMES, CallStyle, Conventions, ReasoningTags
from nybble_server.text.detokenizer import Choice
from nybble_server.text.grammars import GrammarBuilder
from nybble_server.text.json_input import read_json
from nybble_server.text.request_builder import ServedModel

_MISTRAL_ID_LENGTH = 9  # its templates refuse any other


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedChat:
    body: ChatBody
    choices: list[Choice]
    make_parser: Callable[[], AnswerParser] | None  # None: the answer is plain text
    call_style: CallStyle

    def new_call_id(self, prefix: str) -> str:
        if self.call_style.name == "mistral":
            return secrets.token_hex(_MISTRAL_ID_LENGTH)[:_MISTRAL_ID_LENGTH]
        return prefix + secrets.token_hex(12)


class ChatProcessor:
    def __init__(self, model: ServedModel, conventions: Conventions) -> None:
        self.model, self.conventions = model, conventions
        self._style = conventions.calls or HERMES  # any model can be held to it by a grammar

    def render(self, body: Conversation) -> str:
        messages = [self._for_template(message) for message in body.messages]
        tools = [_describe(tool) for tool in body.tools if body.tool_choice != "none"]
        if not self.conventions.template_takes_tools:
            return self.model.render_chat(self._with_tools_in_text(messages, tools), **body.template_options())
        if self._style.name == "llama3_json":  # its templates take one call a turn
            messages = [turn for message in messages for turn in _one_call_each(message)]
        return self.model.render_chat(messages, tools=tools or None, **body.template_options())

    def prepare(self, body: ChatBody) -> PreparedChat:
        tools = self._callable(body)
        prompt = self.render(body)
        think, is_thinking = self._thinking(body, prompt)
        is_forced = body.tool_choice != "auto" and bool(tools)
        several = body.parallel_tool_calls
        if several is None:  # a model that never learned to call tools, when made to, repeats itself
            several = self.conventions.template_takes_tools or not is_forced
        several = several and not isinstance(body.tool_choice, Tool)

        answer, own_grammar = body.shape()
        if own_grammar is not None and (tools or is_thinking):
            cause = "A grammar of your own cannot be combined with tools, or with a template that opens the reasoning."
            raise RequestError(cause, "Use a JSON schema, a regex or a choice.", "structured_outputs")
        is_exact = is_forced or answer is not None or own_grammar is not None
        grammar = GrammarBuilder(self.model.tokenizer)
        if tools and (is_exact or any(tool.function.strict for tool in tools)):
            schemas = {tool.function.name: tool.function.parameters for tool in tools}
            calls = grammar.calls(self._style, schemas, several=several, after_text=not is_exact)
            answer = calls if is_forced or answer is None else f"{answer} | {calls}"
        lark = own_grammar if answer is None else grammar.whole_answer(answer, think, is_thinking=is_thinking)

        markers = [*(self._style.markers if tools else ()), *((think.opener, think.closer) if think else ())]
        added_ids = self.model.tokenizer.added_ids
        choices = self.model.make_choices(
            [prompt],
            body.options(lark),
            add_special_tokens=body.add_special_tokens,
            kept_ids={added_ids[marker] for marker in markers if marker in added_ids},
        )
        make_parser = partial(
            AnswerParser,
            think=think,
            is_thinking=is_thinking,
            is_exact=is_exact,
            calls=self._style if tools else None,
            names={tool.function.name for tool in tools},
            max_calls=None if several else 1,
        )
        return PreparedChat(
            body=body, choices=choices, make_parser=make_parser if think or tools else None, call_style=self._style
        )

    def _callable(self, body: ChatBody) -> list[Tool]:
        by_name = {tool.function.name: tool for tool in body.tools}
        if len(by_name) < len(body.tools):
            raise RequestError("Two tools have the same name.", "Name them apart.", "tools")
        match body.tool_choice:
            case "none":
                return []
            case Tool(function=function) if function.name in by_name:
                return [by_name[function.name]]
            case "required" if body.tools:
                return body.tools
            case "auto" if body.tools and self.conventions.calls is None:
                cause = "This server does not know how the model writes tool calls."
                remedy = 'Set tool_choice to "required" or to a tool, or serve with --tool-call-parser.'
                raise RequestError(cause, remedy, "tool_choice")
            case "auto":
                return body.tools
        raise RequestError("tool_choice asks for a tool that is not among the tools.", "Add it.", "tool_choice")

    def _thinking(self, body: ChatBody, prompt: str) -> tuple[ReasoningTags | None, bool]:
        """How this answer would mark its reasoning, and whether the prompt has opened it."""
        if (style := self.conventions.think) is None:
            return None, False
        if body.template_options().get("continue_final_message"):
            begun = join_text(body.messages[-1].content)
            is_open = begun.rfind(style.opener) > begun.rfind(style.closer)
            return (style if is_open else None), is_open
        ending = prompt.rstrip()
        if ending.endswith(style.closer):  # the template has switched it off
            return None, False
        return style, style.is_implied or ending.endswith(style.opener)

    def _for_template(self, message: Message) -> Json:
        if message.content is None and message.role != "assistant":
            raise RequestError(f"A {message.role} message has no content.", "Give it a string.", "messages")
        turn = {**(message.model_extra or {}), "role": message.role, "content": join_text(message.content)}
        if message.tool_calls:
            turn["tool_calls"] = [self._call_for_template(call) for call in message.tool_calls]
        if message.tool_call_id is not None:
            turn["tool_call_id"] = self._call_id(message.tool_call_id)
        return turn

    def _call_for_template(self, call: ToolCall) -> Json:
        arguments = call.function.arguments
        try:
            decoded = read_json((arguments.strip() or "{}").encode()) if isinstance(arguments, str) else arguments
        except RequestError:
            cause = "The arguments of an earlier tool call are not a JSON object."
            raise RequestError(cause, "Correct them, or leave that call out.", "messages") from None
        function = {"name": call.function.name, "arguments": decoded}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _call_id(self, given: str) -> str:
        if self._style.name != "mistral" or (len(given) == _MISTRAL_ID_LENGTH and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]

    def _with_tools_in_text(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """For a template that would drop the tools and the calls without a word."""
        turns: list[Json] = []
        for previous, message in zip([None, *messages], messages, strict=False):
            if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                spelled = self._style.spell([(call["name"], _compact(call["arguments"])) for call in calls])
                message["content"] = f"{message['content']}\n{spelled}".lstrip()
            if message["role"] != "tool":
                turns.append(message)
                continue
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous and previous["role"] == "tool":
                result = f"{turns.pop()['content']}\n{result}"
            turns.append({"role": "user", "content": result})
        if tools:
            listed = "\n".join(_compact(tool["function"]) for tool in tools)
            example = self._style.spell([("the function's name", "{its arguments, in JSON}")])
            guide = f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
            turns[0] = turns[0] | {"content": f"{guide}\n\n{turns[0]['content']}"}
        return turns


def _describe(tool: Tool) -> Json:
    function = tool.function
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": described}


def _one_call_each(message: Json) -> list[Json]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
