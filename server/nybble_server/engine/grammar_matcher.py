"""Holds a sequence to a grammar with llguidance: before each token, a mask of those that may come."""

import copy
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nybble_model.errors import NybbleError
from nybble_model.text.tokenizer import Tokenizer
from nybble_server.engine import grammar_trial as trial
from nybble_server.engine.messages import Failure

_NUM_KEPT = 32  # compiled grammars
_MAX_CAUSE_CHARS = 300
_REMEDY = "Correct or simplify the schema."
# llguidance knows one end token, but a request may have several or none. It gets one that no model draws.
_UNUSED_END = "<|nybble unused end|>"


class GrammarMatcher:
    """One sequence's place in its grammar. Bit t of a mask, counted from its first byte's lowest, allows token t."""

    def __init__(self, compiled: LLMatcher, drawable: int) -> None:
        """`drawable` is the mask of the model's own tokens."""
        self._compiled = self._matcher = compiled
        self._drawable, self._stops = drawable, 0
        self._tokens: list[int] = []
        self._can_look_ahead = True
        self.mask = self._compute_mask()  # None once the grammar is complete or has failed
        self._may_be_empty = compiled.is_accepting()

    def fork(self, stop_token_ids: Sequence[int]) -> "GrammarMatcher":
        """Of a guide that stays at the start. They share the matcher, which may be large, until the fork moves."""
        guide = copy.copy(self)
        guide._stops, guide._tokens = sum(1 << token for token in set(stop_token_ids)), []
        if self.mask and self._may_be_empty:
            guide.mask = guide._pack(int.from_bytes(self.mask, "little") | guide._stops)
        return guide

    @property
    def failure(self) -> Failure | None:
        if self.mask is not None or (not self._matcher.is_error() and self._matcher.is_accepting()):
            return None
        reason = self._matcher.get_error().strip().partition("\n")[0][:_MAX_CAUSE_CHARS] or "no token fits"
        return Failure("grammar", f"The grammar cannot be enforced: {reason.rstrip('.')}.", _REMEDY)

    def advance(self, token_id: int) -> None:
        self._tokens.append(token_id)
        self._consume(token_id)
        self.mask = self._compute_mask()

    def look_ahead(self, draft: Sequence[int]) -> list[bytes]:
        """The mask after each token of the draft, for as long as the grammar takes them and goes on."""
        masks, mask, num_consumed = [], self.mask, 0
        for token in draft if self._can_look_ahead else ():
            assert mask is not None
            if self._stops >> token & 1 or not mask[token // 8] >> token % 8 & 1:
                break
            self._consume(token)
            num_consumed += 1
            if (mask := self._compute_mask()) is None:
                break
            masks.append(mask)
        if num_consumed and (self._matcher.is_error() or not self._matcher.rollback(num_consumed)):
            # Some grammars cannot go back, and a mere guess must not fail the request.
            self._matcher, self._can_look_ahead = self._compiled.deep_copy(), False
            self._matcher.consume_tokens(self._tokens)
        return masks

    def _consume(self, token_id: int) -> None:
        if self._matcher is self._compiled:
            self._matcher = self._compiled.deep_copy()
        self._matcher.consume_token(token_id)

    def _compute_mask(self) -> bytes | None:
        allowed = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._drawable
        if not allowed or self._matcher.is_error():
            return None
        return self._pack(allowed | self._stops if self._matcher.is_accepting() else allowed)

    def _pack(self, allowed: int) -> bytes:
        return allowed.to_bytes((self._drawable | self._stops).bit_length() // 8 + 1, "little")


class GrammarCompiler:
    """Compiles in a thread, so that steps go on. The tokenizer is loaded when the first grammar comes."""

    def __init__(self, load_tokenizer: Callable[[], Tokenizer], vocab_size: int) -> None:
        self._load_tokenizer, self._vocab_size = load_tokenizer, vocab_size
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammars")
        self._compile = functools.lru_cache(_NUM_KEPT)(self._compile_anew)

    def guide(self, grammar: str, stop_token_ids: Sequence[int]) -> Future[GrammarMatcher | Failure]:
        return self._thread.submit(self._guide, grammar, stop_token_ids)

    def _guide(self, grammar: str, stop_token_ids: Sequence[int]) -> GrammarMatcher | Failure:
        try:
            compiled = self._compile(grammar)
        except NybbleError as error:
            return Failure("grammar", error.cause, error.remedy)
        except (OSError, ValueError) as error:  # no process can be started, or llguidance refuses the tokenizer
            return Failure("grammar", f"The grammar cannot be compiled here: {error}.", "Send the request without it.")
        return compiled if isinstance(compiled, Failure) else compiled.fork(stop_token_ids)

    def _compile_anew(self, grammar: str) -> GrammarMatcher | Failure:
        if not trial.compiles_within_limits(grammar):
            limits = f"{trial.MAX_CPU_S} seconds or {trial.MAX_BYTES >> 30} GiB"
            return Failure("grammar", f"The grammar nests too deeply, or compiling it takes over {limits}.", _REMEDY)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        guide = GrammarMatcher(matcher, ((1 << self._vocab_size) - 1) & ~(1 << self._tokenizer.eos_token))
        return guide.failure or guide

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        extended = tokenizers.Tokenizer.from_str(self._load_tokenizer().to_json())
        extended.add_special_tokens([_UNUSED_END])
        end = extended.token_to_id(_UNUSED_END)
        assert end is not None
        return LLTokenizer(extended.to_str(), n_vocab=max(self._vocab_size, end + 1), eos_token=end)
