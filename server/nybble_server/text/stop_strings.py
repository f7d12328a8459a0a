"""Finds stop strings in text that arrives in pieces."""

import bisect


class StopScanner:
    """Lets text through, except for a tail that could still turn into a stop string."""

    def __init__(self, stops: tuple[str, ...], *, include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._held = ""

    def feed(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to send, and the stop string that ended it, if one did.

        Of several, the one that is completed first wins, however the text was split. One that is
        completed while not `armed` does not count.
        """
        if not self._stops:
            return text, None
        num_held = len(self._held)
        text = self._held + text
        match = self._first_match(text, num_held) if armed else None
        if match is not None:
            end, start, stop = match
            self._held = ""
            cut = end if self._include_stop else start
            return text[:cut], stop
        num_safe = self._start_of_partial(text)
        self._held = text[num_safe:]
        return text[:num_safe], None

    def flush(self) -> str:
        """Release the tail that was held back, at the end of the text."""
        held = self._held
        self._held = ""
        return held

    def _first_match(self, text: str, num_held: int) -> tuple[int, int, str] | None:
        """The end, the start and the string of the first match that ends after the `num_held` old characters."""
        for end in range(num_held + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                return end, end - len(stop), stop
        return None

    def _start_of_partial(self, text: str) -> int:
        """Where the longest tail begins that could grow into a stop string.

        A character that fails is released, and so is tried only once however long the stop strings are.
        """
        for start in range(len(text)):
            tail = text[start:]
            following = bisect.bisect_right(self._stops, tail)  # those that continue the tail sort right after it
            if following < len(self._stops) and self._stops[following].startswith(tail):
                return start
        return len(text)


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` begins that is a beginning of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
