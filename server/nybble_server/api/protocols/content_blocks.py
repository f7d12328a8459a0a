"""What /v1/responses and /v1/messages share: one answer, as a row of blocks that open, grow and close."""

from abc import abstractmethod
from dataclasses import dataclass, field

import msgspec

from nybble_server.api.protocols.body import Json
from nybble_server.api.protocols.reply import Reply, RequestContext
from nybble_server.text.answer_parser import AnswerParser, PartKind
from nybble_server.text.chat_processor import PreparedChat
from nybble_server.text.detokenizer import Delta


@dataclass(slots=True)
class ContentBlock:
    index: int
    kind: PartKind  # never "arguments": they are the pieces of a "call"
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ContentBlocksReply(Reply):
    call_id_prefix: str

    def __init__(self, context: RequestContext, chat: PreparedChat) -> None:
        super().__init__(context, chat.body, chat.choices)
        self._chat = chat
        self._parser = (chat.make_parser or AnswerParser)()
        self._blocks: list[ContentBlock] = []
        self._last = Delta(0)
        self._num_reasoning_tokens = 0

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            self._advance(delta)
        return self._result()

    def events(self, delta: Delta) -> bytes:
        return self._encode(self._advance(delta))

    def _advance(self, delta: Delta) -> list[Json]:
        blocks, events = self._blocks, []
        self._num_generated += delta.num_generated
        for kind, text in self._parser.feed(delta.text, final=delta.finish_reason is not None):
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                events += self._close(blocks[-1]) if blocks else []
                call = (text, self._chat.new_call_id(self.call_id_prefix)) if kind == "call" else ("", "")
                blocks.append(ContentBlock(len(blocks), kind, *call))
                events += self._open(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                events.append(self._grow(blocks[-1], text))
        if blocks and blocks[-1].kind == "reasoning":
            self._num_reasoning_tokens = self._num_generated
        if delta.finish_reason:
            self._last = delta
            if not blocks:  # clients read the first block without looking
                blocks.append(ContentBlock(0, "text"))
                events += self._open(blocks[0])
            events += self._close(blocks[-1])
        return events

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %s\ndata: %s\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events)

    @abstractmethod
    def _open(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _grow(self, block: ContentBlock, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _result(self) -> Json: ...
