"""Turns request bodies into replies, each in a lane for its size, so that none waits behind a much larger one.

    up to 4 KiB, with nothing to wait for    the event loop
    up to 16 KiB                             four threads
    up to 256 KiB, or many sequences         two threads
    up to 1 MiB                              two forked processes at a time
    more                                     one forked process at a time

A thread cannot be stopped, and holds the GIL while it decodes or validates, so it gets only work that is soon done.
"""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import msgspec

from nybble_server.api.errors import ApiError, as_api_error
from nybble_server.api.http import forked_job, request_size
from nybble_server.api.http.forked_job import ChildDied, ForkedJob
from nybble_server.api.protocols.body import read_json
from nybble_server.api.protocols.reply import Reply
from nybble_server.api.protocols.route import JsonRoute, RequestContext
from nybble_server.text.conversation import Json

log = logging.getLogger(__name__)

_INLINE_BYTES = 4 << 10  # this takes less time than a hand-over to a thread
_SMALL_BYTES = 16 << 10
_THREAD_BYTES = 256 << 10
_LARGE_BYTES = 1 << 20
_FEW_SEQUENCES = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A request's body with the route that it came to."""

    route: JsonRoute
    data: bytearray
    context: RequestContext
    check_model_name: Callable[[object], str | None]  # gives the LoRA adapter that it names

    def run(self, fields: Json | None = None) -> tuple[Reply | bytes, int]:
        """The reply to fill, or the finished JSON, and the memory that it holds. `fields` is the decoded body."""
        if fields is None:
            fields = read_json(self.data)
        adapter = self.check_model_name(fields.get("model"))
        context = self.context if adapter is None else replace(self.context, model_name=adapter)
        result = self.route.run(fields, context)
        if isinstance(result, Reply):
            for choice in result.choices:
                choice.request.adapter = adapter
        else:
            result = msgspec.json.encode(result)
        return result, request_size.measure(result, self.data)


class Preparer:
    """Runs jobs. Cancelling `prepare` drops one that waits, and kills one that has a process."""

    def __init__(self) -> None:
        self._small_threads = ThreadPoolExecutor(4, thread_name_prefix="small requests")
        self._medium_threads = ThreadPoolExecutor(2, thread_name_prefix="medium requests")
        self._large_processes = asyncio.Semaphore(2)
        self._largest_processes = asyncio.Semaphore(1)

    async def prepare(self, job: Job, reserve: Callable[[int], None]) -> Reply | bytes:
        """The job's result. `reserve` is told the memory that it holds, and may refuse it by raising."""
        if len(job.data) > _THREAD_BYTES:
            async with self._large_processes if len(job.data) <= _LARGE_BYTES else self._largest_processes:
                return await _run_forked(job, reserve)
        fields = read_json(job.data) if len(job.data) <= _SMALL_BYTES else None
        is_small = fields is not None and _count_sequences(fields) <= _FEW_SEQUENCES
        if is_small and len(job.data) <= _INLINE_BYTES and not job.route.may_block:
            result, nbytes = job.run(fields)
        else:
            threads = self._small_threads if is_small else self._medium_threads
            result, nbytes = await asyncio.wrap_future(threads.submit(job.run, fields))
        reserve(nbytes)
        return result


def _count_sequences(fields: Json) -> int:
    """Prompts times `n`, of a body that is not yet validated. Any other `n` than an integer counts as many."""
    num_samples = fields.get("n") or 1
    if not isinstance(num_samples, int):
        return _FEW_SEQUENCES + 1
    prompt = fields.get("prompt")
    if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
        return len(prompt) * num_samples
    return num_samples


async def _run_forked(job: Job, reserve: Callable[[int], None]) -> Reply | bytes:
    chat = job.context.chat
    child = ForkedJob(lambda: _report(job), shared=[chat, chat.model, chat.model.tokenizer])
    with contextlib.closing(child):
        try:
            outcome = await child.receive()
            if isinstance(outcome, ApiError):
                raise outcome.copy()
            reserve(outcome)
            result: Reply | bytes = await child.receive()
        except ChildDied:
            raise _too_large() from None
    return result


def _report(job: Job) -> Iterator[object]:
    """In the child: the size of the result and then the result, or else the error."""
    try:
        result, nbytes = job.run()
    except MemoryError:
        yield _too_large()
    except Exception as failure:
        error = as_api_error(failure)
        if error.status == 500:  # the failure's own words may quote the prompt
            frames = "".join(traceback.format_tb(failure.__traceback__))
            fields = {"request_id": job.context.request_id}
            log.error("Traceback of a %s:\n%s", type(failure).__name__, frames, extra={"fields": fields})
        yield error
    else:
        yield nbytes
        yield result


def _too_large() -> ApiError:
    return ApiError(413, f"Reading the request takes more than {forked_job.MAX_BYTES >> 30} GiB. Send less at once.")
