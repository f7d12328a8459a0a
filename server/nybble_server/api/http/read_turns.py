"""Makes connections that send much take turns, one in each pass of the event loop.

Otherwise a pass reads megabytes from each of them. It also accepts only one new connection, so a probe's would wait
for as many long passes as there are connections before it.
"""

import asyncio
from collections import deque

from uvicorn.protocols.http.flow_control import FlowControl


class HoldableFlow(FlowControl):
    """uvicorn's flow control, with a second reason not to read that its own calls cannot lift."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__(transport)
        self._is_held = False
        self._is_reading = True

    def pause_reading(self) -> None:
        self.read_paused = True
        self._apply()

    def resume_reading(self) -> None:
        self.read_paused = False
        self._apply()

    def hold(self, is_held: bool) -> None:
        """Stop reading, or leave it to uvicorn again."""
        self._is_held = is_held
        self._apply()

    def _apply(self) -> None:
        should_read = not (self.read_paused or self._is_held)
        if should_read == self._is_reading or self._transport.is_closing():
            return
        self._is_reading = should_read
        if should_read:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()


class ReadTurns:
    """The connections that wait for their turn to read."""

    def __init__(self) -> None:
        self._waiting: deque[HoldableFlow] = deque()

    def wait(self, flow: HoldableFlow) -> None:
        """Stop a connection's reading until those before it have had their turn."""
        flow.hold(True)
        self._waiting.append(flow)
        if len(self._waiting) == 1:
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._waiting.popleft().hold(False)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._next_turn)
