"""What `LLM` returns."""

from dataclasses import dataclass, field, replace
from typing import Any

from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.detokenizer import Choice, Delta
from nybble_server.text.prompt_logprobs import PositionLogprobs


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A function call that the model has made."""

    id: str
    name: str
    arguments: str  # JSON text, as the model wrote it


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """The model's whole answer to one prompt."""

    text: str  # in a chat, without the reasoning and the calls
    token_ids: list[int]  # all that were generated; with `echo`, the prompt's come first
    logprobs: list[float | None] | None  # one for each token, if asked for; None for a prompt's first
    top_logprobs: list[dict[int, float]] | None  # the likeliest token ids at each place
    finish_reason: str
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[PositionLogprobs] | None = None  # one for each token of the prompt, if asked for

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the assistant's turn, to append to the messages of the next chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning is not None:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def plain_completion(answer: Delta, choice: Choice) -> Completion:
    """The completion whose text is all that the model wrote."""
    logprobs = None
    top_logprobs = None
    if choice.request.params.logprobs is not None:
        scores = [token.score for token in answer.tokens]
        logprobs = [score.logprob if score else None for score in scores]
        top_logprobs = [dict(score.alternatives) if score else {} for score in scores]
    return Completion(
        text=answer.text,
        token_ids=[*answer.echoed_ids, *(token.id for token in answer.tokens)],
        logprobs=logprobs,
        top_logprobs=top_logprobs,
        finish_reason=str(answer.finish_reason),
        prompt_logprobs=None if choice.prompt_logprobs is None else list(answer.prompt_logprobs),
    )


def parse_completion(plain: Completion, chat: PreparedChat) -> Completion:
    """Split the text of a chat's plain completion into reasoning, text and calls."""
    text = ""
    reasoning = ""
    calls: list[ToolCall] = []
    for part in AnswerParser(chat.syntax).feed(plain.text, final=True, is_cut=plain.finish_reason == "length"):
        match part.kind:
            case "text":
                text += part.text
            case "reasoning":
                reasoning += part.text
            case "call":
                calls.append(ToolCall(id=chat.syntax.dialect.new_call_id("call_"), name=part.text, arguments=""))
            case "arguments":
                calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + part.text)
    finish_reason = chat.finish_reason(plain.finish_reason, len(calls))
    return replace(plain, text=text, reasoning=reasoning or None, tool_calls=calls, finish_reason=str(finish_reason))
