"""Keeps a sequence's KV blocks and its recurrent state in step, and makes one prefix cache of both."""

from nybble_server.engine.kv_cache import KVCacheManager
from nybble_server.engine.plan import Limits, Work
from nybble_server.engine.recurrent_state import RecurrentStateManager
from nybble_server.engine.sequence import Sequence


class CacheCoordinator:
    """All that the workers keep for sequences, as the scheduler sees it. It sets their `tables` and `state`."""

    def __init__(self, limits: Limits, *, prefix_caching: bool, num_kept_blocks: int) -> None:
        # A model with recurrent state has no use for cached blocks without a snapshot after them.
        self._prefix_caching = prefix_caching and (limits.states is None or limits.states.num_snapshots > 0)
        self.kv = KVCacheManager(limits, num_kept_blocks)
        self.states = None
        if limits.states is not None:
            max_snapshots = limits.states.num_snapshots if prefix_caching else 0
            self.states = RecurrentStateManager(max_snapshots, limits.block_size)

    @property
    def num_snapshots(self) -> int:
        return 0 if self.states is None else self.states.pool.num_snapshots

    def reads_cache(self, sequence: Sequence) -> bool:
        """A cached position has no logits, so a prompt that is to be scored is computed whole."""
        return self._prefix_caching and not sequence.is_scoring

    def expected_cached_length(self, sequence: Sequence) -> int:
        """What a waiting sequence could skip when this was first asked."""
        if sequence.num_expected_cached is None:
            sequence.num_expected_cached = self._cached_length(sequence)
        return sequence.num_expected_cached

    def awaits_snapshot(self, sequence: Sequence) -> bool:
        """Whether a sequence should not start yet, since a running one is computing the state that it needs."""
        if self.states is None or not self.reads_cache(sequence):
            return False
        return self.states.is_promised(sequence.reusable_tokens, sequence.keys, self._cached_length(sequence))

    def start(self, sequence: Sequence) -> bool:
        """Give a sequence its memory, and skip what the prefix cache holds. False if too few blocks are free."""
        tokens, keys = sequence.tokens, sequence.keys
        num_cached = self._cached_length(sequence)
        reusable = sequence.reusable_tokens
        parting = self.kv.cached_length(reusable, keys) if self.states is not None else 0  # from any earlier prompt
        sequence.tables = self.kv.allocate(tokens, keys, num_cached)
        if sequence.tables is None:
            return False
        sequence.num_computed = num_cached
        if self.states is not None:
            request = sequence.request
            marks = [*request.message_starts, parting, min(len(request.prompt), len(reusable)) - 1]
            sequence.state = self.states.start(reusable, keys, num_cached, marks)
        return True

    def chunk_limit(self, sequence: Sequence) -> int:
        """The furthest that a prompt's next chunk may go: to its next snapshot, and as far as there are blocks."""
        assert sequence.tables is not None
        if sequence.awaits_pool:
            return sequence.num_computed
        stops = () if sequence.state is None else sequence.state.stops
        return min([self.kv.capacity(sequence.tables), *(stop for stop in stops if stop > sequence.num_computed)])

    def assign_slots(self, sequence: Sequence, work: Work) -> None:
        """Say in a work that has just been planned where its recurrent state is, if the model has any."""
        if self.states is not None and sequence.state is not None:
            work.state = self.states.move(sequence.state, work)

    def finish(self, sequence: Sequence, work: Work, computed_end: int) -> None:
        """Offer the prefix cache what a work has computed. Its tokens from `computed_end` on were rejected."""
        assert sequence.tables is not None
        if self._prefix_caching:
            self.kv.cache(sequence.tables, sequence.tokens, sequence.keys, range(work.start, computed_end))
        self.kv.slide_windows(sequence.tables, computed_end)
        if self.states is not None and sequence.state is not None:
            self.states.finish(sequence.state, work, sequence.tokens, sequence.keys, computed_end)

    def release(self, sequence: Sequence) -> None:
        """Give back a running sequence's memory."""
        assert sequence.tables is not None
        self.kv.release(sequence.tables)
        if self.states is not None and sequence.state is not None:
            self.states.release(sequence.state)
        sequence.tables = None
        sequence.state = None
        sequence.num_expected_cached = None

    def _cached_length(self, sequence: Sequence) -> int:
        if not self.reads_cache(sequence):
            return 0
        has_snapshot = None if self.states is None else self.states.pool.is_ready
        return self.kv.cached_length(sequence.reusable_tokens, sequence.keys, has_snapshot)
