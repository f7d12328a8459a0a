"""Ends a request's wait from outside, with an error of the interrupter's choice."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from nybble_server.api.errors import ApiError


class Interruption:
    """Cancels whatever the body of `scope` awaits, and raises the error from there."""

    def __init__(self) -> None:
        self._error: ApiError | None = None
        self._timeout: asyncio.Timeout | None = None

    def interrupt(self, error: ApiError) -> None:
        """Make the scope raise `error`. Only the first call counts, and none after the scope has ended."""
        if self._timeout is not None and self._error is None:
            self._error = error
            self._timeout.reschedule(0)

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        """The stretch of a task that can be interrupted."""
        try:
            async with asyncio.timeout(None) as self._timeout:
                yield
        except TimeoutError:
            if self._error is None:
                raise
        finally:
            self._timeout = None
        if self._error:
            raise self._error.copy()
