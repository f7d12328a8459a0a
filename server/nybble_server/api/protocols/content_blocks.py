"""What the replies of /v1/responses and /v1/messages share: one answer, as content blocks that open, grow and close."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from nybble_server.api.protocols.chat import ChatBody
from nybble_server.api.protocols.reply import GeneratedReply
from nybble_server.api.protocols.route import RequestContext
from nybble_server.text.answer_parser import AnswerParser
from nybble_server.text.answer_parts import PartKind
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.detokenizer import Delta

Event = Mapping[str, Any]  # its "type" is also its name in the stream


@dataclass(slots=True)
class ContentBlock:
    """A stretch of reasoning, a stretch of text, or one tool call."""

    index: int
    kind: PartKind  # never "arguments": they are the pieces of a "call"
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far, or a call's arguments."""
        return "".join(self.pieces)


class ContentBlocksReply(GeneratedReply):
    """A reply with one choice, which is a list of content blocks. Its stream has named events."""

    call_id_prefix: ClassVar[str]

    def __init__(self, context: RequestContext, body: ChatBody, chat: PreparedChat) -> None:
        super().__init__(context, body, chat.choices)
        self._includes_reasoning = body.include_reasoning
        self._dialect = chat.syntax.dialect
        self._parser = AnswerParser(chat.syntax)
        self._blocks: list[ContentBlock] = []
        self._last_delta = Delta(0)  # says how the answer ended, once it has
        self._num_reasoning_tokens = 0

    def collect(self, delta: Delta) -> None:
        self._advance(delta)

    def whole(self) -> Mapping[str, object]:
        return self._result()

    def events(self, delta: Delta) -> bytes:
        return self._encode(self._advance(delta))

    def _advance(self, delta: Delta) -> list[Event]:
        blocks = self._blocks
        events: list[Event] = []
        self._num_generated += delta.num_generated
        is_cut = delta.finish_reason == "length"
        for kind, text in self._parser.feed(delta.text, final=delta.finish_reason is not None, is_cut=is_cut):
            if kind == "reasoning" and not self._includes_reasoning:
                continue
            if kind == "call":
                call_id = self._dialect.new_call_id(self.call_id_prefix)
                events += self._begin(ContentBlock(len(blocks), kind, name=text, call_id=call_id))
                continue
            continues_block = kind == "arguments" or (blocks and blocks[-1].kind == kind)
            if not continues_block:
                events += self._begin(ContentBlock(len(blocks), kind))
            blocks[-1].pieces.append(text)
            events += self._grow(blocks[-1], text)
        if blocks and blocks[-1].kind == "reasoning":
            self._num_reasoning_tokens = self._num_generated
        if delta.finish_reason:
            self._last_delta = delta
            if not blocks and self.choices[0].request.params.max_tokens > 0:  # clients read the first without looking
                events += self._begin(ContentBlock(0, "text"))
            if blocks:
                events += self._close(blocks[-1])
        return events

    def _begin(self, block: ContentBlock) -> list[Event]:
        events = self._close(self._blocks[-1]) if self._blocks else []
        self._blocks.append(block)
        return events + self._open(block)

    def _encode(self, events: Sequence[Event]) -> bytes:
        frames = [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event)) for event in events]
        return b"".join(frames)

    @abstractmethod
    def _open(self, block: ContentBlock) -> list[Event]:
        """The events that announce an empty block."""

    @abstractmethod
    def _grow(self, block: ContentBlock, text: str) -> list[Event]:
        """The events that add `text` to a block."""

    @abstractmethod
    def _close(self, block: ContentBlock) -> list[Event]:
        """The events that end a block."""

    @abstractmethod
    def _result(self) -> Mapping[str, object]:
        """The whole reply so far."""
