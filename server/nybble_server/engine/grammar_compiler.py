"""Compiles grammars in threads, so that steps go on and a slow grammar holds up no quick one."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nybble_server.engine.grammar_matcher import REMEDY, GrammarMatcher
from nybble_server.engine.grammar_trial import MAX_BYTES, Abandoned, OutOfTime, TooComplex, try_grammar
from nybble_server.engine.messages import Failure

MAX_CPU_S = 3
# A grammar first gets this much CPU time. If it needs more, or is long, it waits its turn with the other slow ones.
_QUICK_CPU_S = 0.2
_QUICK_CHARS = 64 << 10
_NUM_QUICK_THREADS = 4
_NUM_KEPT = 32  # compiled grammars
_LARGE_VOCAB_SIZE = 1 << 16  # a smaller one is indexed in well under a second
# llguidance knows one end token, but a request may have several or none. It gets one that no model draws.
_UNUSED_END = "<|nybble unused end|>"

_PAST_LIMITS = Failure(
    "grammar",
    f"The grammar nests too deeply, or compiling it takes over {MAX_CPU_S} seconds or {MAX_BYTES >> 30} GiB.",
    REMEDY,
)


class _Waiter(NamedTuple):
    """A sequence that waits for a grammar."""

    future: Future[GrammarMatcher | Failure]
    stop_token_ids: Collection[int]

    def answer(self, compiled: GrammarMatcher | Failure) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(compiled if isinstance(compiled, Failure) else compiled.fork(self.stop_token_ids))


class GrammarCompiler:
    """Compiles each grammar once, for as long as a sequence waits."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._quick_threads = ThreadPoolExecutor(_NUM_QUICK_THREADS, thread_name_prefix="grammars")
        self._slow_thread = ThreadPoolExecutor(1, thread_name_prefix="slow grammars")
        self._lock = threading.Lock()  # for the next two
        self._waiters: dict[str, list[_Waiter]] = {}  # by the grammar that is being compiled
        self._kept: OrderedDict[str, GrammarMatcher | Failure] = OrderedDict()  # the longest unused first

    def submit(self, grammar: str, stop_token_ids: Collection[int]) -> Future[GrammarMatcher | Failure]:
        """A matcher for one sequence, which may end on `stop_token_ids` wherever the grammar is satisfied.

        The work stops once every future of a grammar is cancelled.
        """
        waiter = _Waiter(Future(), stop_token_ids)
        with self._lock:
            if grammar in self._kept:
                self._kept.move_to_end(grammar)
                waiter.answer(self._kept[grammar])
            elif grammar in self._waiters:
                self._waiters[grammar].append(waiter)
            else:
                self._waiters[grammar] = [waiter]
                self._start(grammar, is_quick=len(grammar) <= _QUICK_CHARS)
        return waiter.future

    def index_if_large(self) -> None:
        """Index a large vocabulary now. That holds the GIL, and so would stall every stream at the first grammar."""
        if self._vocab_size > _LARGE_VOCAB_SIZE:
            with contextlib.suppress(ValueError):  # llguidance refuses the tokenizer, which each grammar will report
                _ = self._tokenizer

    def _start(self, grammar: str, *, is_quick: bool) -> None:
        threads = self._quick_threads if is_quick else self._slow_thread
        threads.submit(self._run, grammar, is_quick=is_quick)

    def _run(self, grammar: str, *, is_quick: bool) -> None:
        max_cpu_s = _QUICK_CPU_S if is_quick else MAX_CPU_S
        try:
            lark = try_grammar(grammar, max_cpu_s, functools.partial(self._is_wanted, grammar))
            self._finish(grammar, self._compile(lark))
        except Abandoned:
            pass
        except OutOfTime:
            if is_quick:
                self._start(grammar, is_quick=False)
            else:
                self._finish(grammar, _PAST_LIMITS)
        except TooComplex:
            self._finish(grammar, _PAST_LIMITS)
        except Exception as error:  # it is not valid, no process can be started, or llguidance refuses the tokenizer
            failure = Failure("grammar", f"The grammar cannot be compiled: {error}.", "Correct it, or leave it out.")
            self._finish(grammar, failure, is_kept=False)

    def _is_wanted(self, grammar: str) -> bool:
        """Whether a sequence still waits for the grammar. If none does, the next to ask starts anew."""
        with self._lock:
            waiters = [waiter for waiter in self._waiters.pop(grammar) if not waiter.future.cancelled()]
            if waiters:
                self._waiters[grammar] = waiters
            return bool(waiters)

    def _finish(self, grammar: str, compiled: GrammarMatcher | Failure, *, is_kept: bool = True) -> None:
        with self._lock:
            waiters = self._waiters.pop(grammar)
            if is_kept:
                self._kept[grammar] = compiled
            if len(self._kept) > _NUM_KEPT:
                self._kept.popitem(last=False)
        for waiter in waiters:
            waiter.answer(compiled)

    def _compile(self, lark: str) -> GrammarMatcher | Failure:
        compiled = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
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
