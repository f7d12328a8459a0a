"""Finds stop strings in text that arrives in pieces."""


class StopScanner:
    """Lets text through, except for a tail that could still turn into a stop string."""

    def __init__(self, stops: tuple[str, ...], *, include_stop: bool) -> None:
        self._stops = stops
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
        num_safe = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[num_safe:]
        return text[:num_safe], None

    def flush(self) -> str:
        """Release the tail that was held back, at the end of the text."""
        held = self._held
        self._held = ""
        return held

    def _first_match(self, text: str, num_held: int) -> tuple[int, int, str] | None:
        """The end, the start and the string of the first match that ends after the `num_held` old characters."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, num_held - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest tail of `text` begins that is a beginning of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
