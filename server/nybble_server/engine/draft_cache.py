"""Tracks what the KV cache of a draft model or head holds, and makes the works that fill it.

That cache has the same blocks as the model's first cache group, so it needs no allocator: it is shared, preempted and
freed with the model's own. But it is filled only when a draft is wanted, so it may lag behind. Whatever it holds, a
wrong entry could cost drafts and never change an answer.
"""

from dataclasses import dataclass, field

import msgspec

from nybble_server.engine.drafts import Stream
from nybble_server.engine.kv_cache import BlockTables
from nybble_server.engine.plan import StateMove, Work
from nybble_server.engine.sequence import Sequence


@dataclass(frozen=True, slots=True, kw_only=True)
class DrafterShape:
    """What the engine must know of a draft model or head."""

    is_head: bool  # then its position p takes token p + 1, with the model's output at p
    max_length: int  # the longest sequence, draft included, that it can continue
    num_state_slots: int = 0  # if it has recurrent state: two for each sequence that can have drafts at once


@dataclass(slots=True)
class _Cursor:
    """How far the drafter has got in one sequence."""

    tables: BlockTables  # in which its positions lie. A preempted sequence comes back with others.
    num_computed: int = 0  # positions, whose tokens are all final
    ahead: list[int] = field(default_factory=list)  # draft tokens, computed at the positions after those


class DraftCache:
    """In each step, ask for a sequence's `backlog`, `catch_up` with it, and then `extend` its draft token by token."""

    def __init__(self, shape: DrafterShape, block_size: int) -> None:
        self._shape = shape
        self._shift = int(shape.is_head)
        self._block_size = block_size
        self._cursors: dict[int, _Cursor] = {}
        self._keys: dict[int, bytes] = {}  # by block, the prefix that the drafter has computed there in full
        # Recurrent state cannot be rewound. So final tokens go into an even slot, and drafts into the one after it.
        self._slots: dict[int, int] = {}
        self._free_slots = list(range(0, shape.num_state_slots, 2))

    def has_room(self, sequence: Sequence) -> bool:
        """Whether the drafter can take the sequence on."""
        if len(sequence.tokens) >= self._shape.max_length:
            return False
        return not self._shape.num_state_slots or sequence.request.id in self._slots or bool(self._free_slots)

    def backlog(self, sequence: Sequence) -> int:
        """The positions to compute before a sequence's first draft token. There is always at least one."""
        assert sequence.tables is not None
        cursor = self._cursors.get(sequence.request.id)
        if cursor is None or cursor.tables is not sequence.tables:
            cursor = self._cursors[sequence.request.id] = _Cursor(sequence.tables)
        length = len(sequence.tokens) - self._shift
        if not self._shape.num_state_slots:
            self._keep_accepted(sequence, cursor)
            self._skip_cached(sequence, cursor)
            cursor.num_computed = min(cursor.num_computed, length - 1)
        elif cursor.num_computed == length:  # the step that it last drafted for was taken back
            cursor.num_computed = 0
        return length - cursor.num_computed

    def catch_up(self, stream: Stream, max_tokens: int) -> Work:
        """A work for the backlog, or a part of it. If it reaches the end, it draws the first draft token."""
        sequence = stream.sequence
        request_id = sequence.request.id
        cursor = self._cursors[request_id]
        start = cursor.num_computed
        token_ids = sequence.tokens[start + self._shift : start + self._shift + max_tokens]
        state = None
        if self._shape.num_state_slots:
            if request_id not in self._slots:
                self._slots[request_id] = self._free_slots.pop()
            slot = self._slots[request_id]
            state = StateMove(source=slot if start else None, slot=slot)
        work = self._work(stream, token_ids, start, state)
        self._advance(sequence, cursor, work.end)
        if work.end + self._shift < len(sequence.tokens):
            work.num_logits = 0
            work.next_token_id = sequence.tokens[work.end + self._shift]
        return work

    def extend(self, stream: Stream, draft: list[int]) -> Work:
        """A work that takes the draft's last token, and draws the next."""
        request_id = stream.sequence.request.id
        cursor = self._cursors[request_id]
        state = None
        if self._shape.num_state_slots:
            slot = self._slots[request_id]
            state = StateMove(source=slot if len(draft) == 1 else slot + 1, slot=slot + 1)
        elif not self._shape.is_head:  # a head computes the position again, once it has the model's own output
            cursor.ahead = list(draft)
        return self._work(stream, draft[-1:], cursor.num_computed + len(draft) - 1, state)

    def forget(self, request_id: int) -> None:
        """Drop a request that has ended."""
        self._cursors.pop(request_id, None)
        if request_id in self._slots:
            self._free_slots.append(self._slots.pop(request_id))

    def _work(self, stream: Stream, token_ids: list[int], start: int, state: StateMove | None) -> Work:
        """It draws as the model will, with the penalties and the mask of the step's first token."""
        table = stream.work.block_tables[0]
        for block in table[start // self._block_size : (start + len(token_ids) - 1) // self._block_size + 1]:
            self._keys.pop(block, None)
        return msgspec.structs.replace(stream.work, token_ids=token_ids, start=start, block_tables=[table], state=state)

    def _advance(self, sequence: Sequence, cursor: _Cursor, num_computed: int) -> None:
        for index in range(cursor.num_computed // self._block_size, num_computed // self._block_size):
            self._keys[cursor.tables.blocks[0][index]] = sequence.keys.of(sequence.tokens, index)
        cursor.num_computed = num_computed

    def _keep_accepted(self, sequence: Sequence, cursor: _Cursor) -> None:
        end = cursor.num_computed
        for token_id in cursor.ahead:
            if end == len(sequence.tokens) or sequence.tokens[end] != token_id:
                break
            end += 1
        cursor.ahead = []
        self._advance(sequence, cursor, end)

    def _skip_cached(self, sequence: Sequence, cursor: _Cursor) -> None:
        """Skip the blocks that were computed for another sequence, or for this one before it was preempted."""
        table = cursor.tables.blocks[0]
        for index in range(cursor.num_computed // self._block_size, (len(sequence.tokens) - 1) // self._block_size):
            if self._keys.get(table[index]) != sequence.keys.of(sequence.tokens, index):
                return
            # A head's last position in a block depends on the next block's first token, which the key leaves out.
            cursor.num_computed = (index + 1) * self._block_size - self._shift
