"""Turns a conversation with its tools into a prompt, a grammar and the syntax of the answer."""

from dataclasses import dataclass, replace
from functools import partial

from nybble_server.engine.sampling_params import RequestError
from nybble_server.text import tool_prompt
from nybble_server.text.answer_parser import AnswerSyntax
from nybble_server.text.conventions import Conventions
from nybble_server.text.conversation import Conversation, Tool
from nybble_server.text.detokenizer import Choice
from nybble_server.text.dialects import DEFAULT_DIALECT
from nybble_server.text.dialects.base import Dialect, FramedDialect
from nybble_server.text.grammars import AnswerFormat, GrammarBuilder
from nybble_server.text.message_starts import MessageStarts
from nybble_server.text.prompt_builder import PromptBuilder, drop_oldest_turns
from nybble_server.text.reasoning import ReasoningTags
from nybble_server.text.request_builder import ContextOverflowError, GenerationOptions, ServedModel

_MAX_FLAT_SCHEMA_CHARS = 16_384  # far below the limit on a grammar, which only strict tools may reach
_ANY_TOOL = Tool(name="", description="", parameters={"type": "object"}, strict=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedChat:
    """A chat that is ready for the engine, with what is needed to parse its answers."""

    choices: list[Choice]
    syntax: AnswerSyntax
    is_call_named: bool  # tool_choice named the function

    def finish_reason(self, engine_reason: str | None, num_calls: int) -> str | None:
        """OpenAI's reason for an answer's end. Like vLLM, it gives "stop" after a call that was asked for by name."""
        if engine_reason == "stop" and num_calls > 0 and not self.is_call_named:
            return "tool_calls"
        return engine_reason


class ChatProcessor:
    """Prepares chats for one model. It is safe to share between threads."""

    def __init__(self, model: ServedModel, conventions: Conventions) -> None:
        self.model = model
        self.prompts = PromptBuilder(model.tokenizer, conventions, model.max_model_len, model.template_defaults)
        self._message_starts = MessageStarts(model.tokenizer)
        self._conventions = conventions
        self._dialect = conventions.written_dialect

    def prepare(
        self,
        conversation: Conversation,
        options: GenerationOptions,
        answer_format: AnswerFormat,
        *,
        add_special_tokens: bool = False,
        may_only_prefill: bool = False,
    ) -> PreparedChat:
        """Make a chat's requests for the engine. Raises RequestError unless they can run."""
        self.model.check_generates()
        tools = self._callable_tools(conversation)
        if tools and options.echo:
            raise RequestError("echo cannot be combined with tools.", "Leave it out.", "echo")
        if conversation.drops_oldest_turns:
            conversation = drop_oldest_turns(conversation, lambda shorter: self._fits(shorter, options.max_tokens))
        check_length = partial(self.model.check_length, is_truncated=options.truncate_prompt_tokens is not None)
        prompt = self.prompts.build(conversation, check_length, add_special_tokens=add_special_tokens)
        is_call_forced = bool(tools) and conversation.tool_choice != "auto"
        is_continued = bool(conversation.template_variables.get("continue_final_message"))
        dialect = self._dialect
        if isinstance(dialect, FramedDialect):
            dialect = dialect.after_prompt(prompt.text, is_continued=is_continued)
        reasoning_tags, starts_in_reasoning = self._reasoning(conversation, prompt.text, dialect)
        syntax = AnswerSyntax(
            dialect=dialect,
            tools={tool.name: tool.parameters for tool in tools},
            strict_tools=frozenset(tool.name for tool in tools if tool.strict),
            custom_tools=frozenset(tool.name for tool in tools if tool.is_custom),
            max_calls=None if self._allows_several_calls(conversation, is_call_forced) else 1,
            reasoning_tags=reasoning_tags,
            starts_in_reasoning=starts_in_reasoning,
            is_enforced=is_call_forced or not answer_format.is_free,
        )
        budget = self._reasoning_budget(conversation, reasoning_tags, options.max_tokens)
        grammar = self._grammar(conversation, tools, syntax, answer_format, budget)
        if self._conventions.reasoning_tags and self._conventions.reasoning_tags.is_channel:
            syntax = replace(syntax, reasoning_tags=self._conventions.reasoning_tags)
        if options.echo:  # the text then begins with the prompt, and is left as it is
            syntax = AnswerSyntax(dialect=DEFAULT_DIALECT)
        added_ids = self.model.tokenizer.added_ids
        is_continuation = options.echo or is_continued
        end_ids = [added_ids[token] for token in dialect.end_tokens if token in added_ids and not options.ignore_eos]
        choices = self.model.make_choices(
            [prompt.ids],
            replace(options, grammar=grammar, stop_token_ids=[*options.stop_token_ids, *end_ids]),
            add_special_tokens=False,
            may_only_prefill=may_only_prefill,
            starts_text=not is_continuation and answer_format.is_free,  # a format decides on its spaces itself
            kept_ids={added_ids[marker] for marker in syntax.markers if marker in added_ids},
        )
        if self.model.takes_snapshots:
            starts = self._message_starts.find(choices[0].request.prompt, conversation.messages)
            for choice in choices:
                choice.request.message_starts = starts
        return PreparedChat(choices=choices, syntax=syntax, is_call_named=conversation.tool_choice == "named")

    def _fits(self, conversation: Conversation, max_tokens: int | None) -> bool:
        """Whether its prompt leaves room for the answer, for which at most a quarter of the context is kept."""
        context = self.model.max_model_len
        try:
            prompt = self.prompts.build(conversation, self.model.check_length, add_special_tokens=False)
        except ContextOverflowError:
            return False
        return len(prompt.ids) + min(max_tokens or context, context // 4) <= context

    def _callable_tools(self, conversation: Conversation) -> list[Tool]:
        tools = conversation.tools
        names = {tool.name for tool in tools}
        if len(names) < len(tools):
            raise RequestError("Two tools have the same name.", "Name them apart.", "tools")
        if conversation.tool_choice == "none":
            return []
        allowed = names if conversation.allowed_tools is None else conversation.allowed_tools
        if not allowed <= names or (not allowed and conversation.tool_choice != "auto"):
            raise RequestError("tool_choice asks for a tool that is not among the tools.", "Add it.", "tool_choice")
        if allowed and conversation.tool_choice == "auto" and self._conventions.dialect is None:
            cause = "This server does not know how the model writes tool calls."
            remedy = 'Set tool_choice to "required" or to a tool, or serve with --tool-call-parser.'
            raise RequestError(cause, remedy, "tool_choice")
        return [tool for tool in tools if tool.name in allowed]

    def _allows_several_calls(self, conversation: Conversation, is_call_forced: bool) -> bool:
        if conversation.tool_choice == "named":
            return False
        if conversation.parallel_tool_calls is not None:
            return conversation.parallel_tool_calls
        # A model that never learned to call tools, when made to, repeats itself.
        return self._conventions.template_reads_tools or not is_call_forced

    def _enforces_names(self, conversation: Conversation, tools: list[Tool]) -> bool:
        """Whether only some tools are allowed, or the model was shown examples and may invent names like theirs."""
        return len(tools) < len(conversation.tools) or not self._conventions.template_reads_tools

    def _tools_held_to_schema(self, tools: list[Tool]) -> set[str]:
        """The strict ones. A model that sees only signatures invents arguments, so a few flat ones are held too."""
        held = {tool.name for tool in tools if tool.strict}
        if self._conventions.template_reads_tools:
            return held
        flat = [tool for tool in tools if tool_prompt.is_flat(tool)]
        if sum(len(str(tool.parameters)) for tool in flat) <= _MAX_FLAT_SCHEMA_CHARS:
            held.update(tool.name for tool in flat)
        return held

    def _reasoning(
        self, conversation: Conversation, prompt: str, dialect: Dialect
    ) -> tuple[ReasoningTags | None, bool]:
        """The tags of this answer's reasoning, if it can have any, and whether the prompt has opened it."""
        tags = self._conventions.reasoning_tags
        if tags is None or (isinstance(dialect, FramedDialect) and dialect.starts_in_text):
            return None, False
        if conversation.template_variables.get("continue_final_message"):
            begun = conversation.messages[-1].content
            if begun.rfind(tags.opener) > begun.rfind(tags.closer):
                return tags, True
            return None, False
        ending = prompt.rstrip()
        if ending.endswith(tags.closer):  # the template has switched it off
            return None, False
        return tags, tags.is_implied or ending.endswith(tags.opener.rstrip())

    def _reasoning_budget(
        self, conversation: Conversation, tags: ReasoningTags | None, max_tokens: int | None
    ) -> int | None:
        """The most tokens of reasoning, or None if no limit can be reached."""
        if tags is None:
            return None
        variables = {**self.model.template_defaults, **conversation.template_variables}
        is_off = variables.get("enable_thinking") is False or variables.get("reasoning_effort") == "none"
        if is_off and not tags.has_switch:
            return 0
        budget = conversation.reasoning_budget
        most_tokens = min(max_tokens or self.model.max_model_len, self.model.max_model_len)
        return None if budget is None or budget >= most_tokens else budget

    def _grammar(
        self,
        conversation: Conversation,
        tools: list[Tool],
        syntax: AnswerSyntax,
        answer_format: AnswerFormat,
        reasoning_budget: int | None,
    ) -> str | None:
        """The grammar of the whole answer, or None if nothing in it is enforced."""
        dialect = syntax.dialect
        is_framed = isinstance(dialect, FramedDialect)
        if answer_format.own_grammar is not None:
            if is_framed:
                cause = "A grammar of your own cannot be used with a model that writes its answer in channels."
                raise RequestError(cause, "Use a JSON schema, a regex or a choice.", "structured_outputs")
            if syntax.tools or syntax.starts_in_reasoning:
                cause = (
                    "A grammar of your own cannot be combined with tools, or with a template that opens the reasoning."
                )
                raise RequestError(cause, "Use a JSON schema, a regex or a choice.", "structured_outputs")
            return answer_format.own_grammar

        tags = syntax.reasoning_tags
        reserved_opener = tags.opener if tags and reasoning_budget is not None else None
        grammar = GrammarBuilder(self.model.tokenizer, reserved_opener)
        several = syntax.max_calls is None
        spells_out_calls = is_framed and reasoning_budget is not None  # free markers would let more reasoning in
        if tools and syntax.is_enforced:
            arguments = {tool.name: dialect.arguments_rule(grammar, tool) for tool in tools}
            rule = dialect.calls_rule(grammar, arguments, several=several)
            if conversation.tool_choice == "auto" and answer_format.rule is not None:
                rule = f"{dialect.text_rule(grammar, answer_format.rule)} | {rule}"
        elif answer_format.rule is not None:
            rule = dialect.text_rule(grammar, answer_format.rule)
        elif syntax.strict_tools or (tools and (spells_out_calls or self._enforces_names(conversation, tools))):
            loose = dialect.arguments_rule(grammar, _ANY_TOOL)
            held = self._tools_held_to_schema(tools)
            arguments = {
                tool.name: dialect.arguments_rule(grammar, tool) if tool.name in held else loose for tool in tools
            }
            rule = dialect.text_or_calls_rule(grammar, arguments, several=several)
        elif reasoning_budget is not None:
            rule = dialect.text_rule(grammar, grammar.anything(dialect.markers if tools else ()))
        else:
            return None
        if tags:
            rule = grammar.after_reasoning(
                rule, tags, is_open=syntax.starts_in_reasoning, budget=reasoning_budget, lead=dialect.turn_start
            )
        return grammar.finish(rule)
