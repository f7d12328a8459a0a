"""Holds a sequence to a grammar with llguidance: before each token, a mask of those that may come."""

import copy
import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nybble_server.engine.grammar_trial import MAX_BYTES, MAX_CPU_S, compiles_within_limits
from nybble_server.engine.messages import Failure

_NUM_KEPT = 32  # compiled grammars
_MAX_CAUSE_CHARS = 300
_REMEDY = "Correct or simplify the schema."
# llguidance knows one end token, but a request may have several or none. It gets one that no model draws.
_UNUSED_END = "<|nybble unused end|>"


class GrammarMatcher:
    """One sequence's place in its grammar. Bit t of a mask, counted from its first byte's lowest, allows token t."""

    def __init__(self, compiled: LLMatcher, drawable_bits: int) -> None:
        """`drawable_bits` is the mask of the model's own tokens."""
        self._compiled = compiled
        self._matcher = compiled
        self._drawable_bits = drawable_bits
        self._stop_bits = 0
        self._tokens: list[int] = []
        self._can_look_ahead = True
        self.mask = self._compute_mask()  # None once the grammar is complete or has failed
        self._may_be_empty = compiled.is_accepting()

    def fork(self, stop_token_ids: Sequence[int]) -> "GrammarMatcher":
        """A copy for one sequence, of a matcher that stays at the start. It shares the large parts until it moves."""
        fork = copy.copy(self)
        fork._stop_bits = sum(1 << token for token in set(stop_token_ids))
        fork._tokens = []
        if self.mask and self._may_be_empty:
            fork.mask = fork._pack(int.from_bytes(self.mask, "little") | fork._stop_bits)
        return fork

    @property
    def failure(self) -> Failure | None:
        """Why no token can follow, unless one can or the grammar is complete."""
        if self.mask is not None:
            return None
        if not self._matcher.is_error() and self._matcher.is_accepting():
            return None
        first_line = self._matcher.get_error().strip().partition("\n")[0]
        reason = first_line[:_MAX_CAUSE_CHARS].rstrip(".") or "no token fits"
        return Failure("grammar", f"The grammar cannot be enforced: {reason}.", _REMEDY)

    def advance(self, token_id: int) -> None:
        """Move past a token that the mask allowed."""
        self._tokens.append(token_id)
        self._consume(token_id)
        self.mask = self._compute_mask()

    def look_ahead(self, draft: Sequence[int]) -> list[bytes]:
        """The mask after each token of the draft, for as long as the grammar takes them and goes on."""
        if not self._can_look_ahead:
            return []
        masks = []
        mask = self.mask
        num_consumed = 0
        for token in draft:
            assert mask is not None
            is_stop = (self._stop_bits >> token) & 1
            is_allowed = (mask[token // 8] >> (token % 8)) & 1
            if is_stop or not is_allowed:
                break
            self._consume(token)
            num_consumed += 1
            mask = self._compute_mask()
            if mask is None:
                break
            masks.append(mask)
        if num_consumed:
            self._roll_back(num_consumed)
        return masks

    def _roll_back(self, num_tokens: int) -> None:
        if not self._matcher.is_error() and self._matcher.rollback(num_tokens):
            return
        # Some grammars cannot go back, and a mere draft must not fail the request.
        self._can_look_ahead = False
        self._matcher = self._compiled.deep_copy()
        self._matcher.consume_tokens(self._tokens)

    def _consume(self, token_id: int) -> None:
        if self._matcher is self._compiled:
            self._matcher = self._compiled.deep_copy()
        self._matcher.consume_token(token_id)

    def _compute_mask(self) -> bytes | None:
        allowed = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._drawable_bits
        if not allowed or self._matcher.is_error():
            return None
        if self._matcher.is_accepting():
            allowed |= self._stop_bits
        return self._pack(allowed)

    def _pack(self, allowed: int) -> bytes:
        num_bits = (self._drawable_bits | self._stop_bits).bit_length()
        return allowed.to_bytes(num_bits // 8 + 1, "little")


class GrammarCompiler:
    """Compiles grammars in a thread, so that steps go on. The vocabulary is indexed when the first one comes."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammars")
        self._compile = functools.lru_cache(_NUM_KEPT)(self._compile_anew)

    def submit(self, grammar: str, stop_token_ids: Sequence[int]) -> Future[GrammarMatcher | Failure]:
        """A matcher for one sequence, which may end on `stop_token_ids` wherever the grammar is satisfied."""
        return self._thread.submit(self._new_matcher, grammar, stop_token_ids)

    def _new_matcher(self, grammar: str, stop_token_ids: Sequence[int]) -> GrammarMatcher | Failure:
        try:
            compiled = self._compile(grammar)
        except (OSError, ValueError) as error:  # no process can be started, or llguidance refuses the tokenizer
            return Failure("grammar", f"The grammar cannot be compiled here: {error}.", "Send the request without it.")
        return compiled if isinstance(compiled, Failure) else compiled.fork(stop_token_ids)

    def _compile_anew(self, grammar: str) -> GrammarMatcher | Failure:
        if not compiles_within_limits(grammar):
            limits = f"{MAX_CPU_S} seconds or {MAX_BYTES >> 30} GiB"
            return Failure("grammar", f"The grammar nests too deeply, or compiling it takes over {limits}.", _REMEDY)
        compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        all_tokens = (1 << self._vocab_size) - 1
        matcher = GrammarMatcher(compiled, all_tokens & ~(1 << self._tokenizer.eos_token))
        return matcher.failure or matcher

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        extended = tokenizers.Tokenizer.from_str(self._tokenizer_json)
        extended.add_special_tokens([_UNUSED_END])
        end = extended.token_to_id(_UNUSED_END)
        assert end is not None
        return LLTokenizer(extended.to_str(), n_vocab=max(self._vocab_size, end + 1), eos_token=end)
