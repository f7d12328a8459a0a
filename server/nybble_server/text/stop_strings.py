"""Finds stop strings in text that arrives in pieces."""


class StopScanner:
    """Lets text through, except for a tail that could still turn into a stop string."""

    def __init__(self, stops: tuple[str, ...], *, include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = ""

    def feed(self, text: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to send, and the stop string that ended it, if one did.

        Of several, the one that is completed first wins, however the text was split. One that is
        completed while not `armed` does not count.
        """
        if not self._stops:
            return text, None
        old, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops if armed)
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, stop = min(found)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` begins that is a beginning of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
