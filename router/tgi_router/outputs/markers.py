"""Finding markers, such as stop strings and the openings of tool calls, in text that arrives in pieces."""

from collections.abc import Collection


def find_first(text: str, markers: Collection[str]) -> tuple[int, str] | None:
    """Where the marker that is completed first begins, as if the text had come a character at a time."""
    found = [(start + len(marker), start, marker) for marker in markers if (start := text.find(marker)) >= 0]
    return min(found)[1:] if found else None


def safe_length(text: str, markers: Collection[str]) -> int:
    """How much of the text no continuation could make part of a marker."""
    safe = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0), safe)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, safe)
        if start >= 0:
            safe = start
    return safe


class StopFilter:
    """Passes on the text before the first stop string, holding back what may be the start of one.

    Once the text holds `until`, all of it passes.
    """

    def __init__(self, stops: Collection[str], until: str = "") -> None:
        self._stops = [*stops, until] if until else stops
        self._until = until
        self._held = ""
        self.stopped: str | None = None  # the stop string, once one is found

    def push(self, text: str, last: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        found = find_first(text, self._stops)
        if found and self._until and self._until in text[: found[0] + len(found[1])]:
            self._stops, found = (), None
        if found:
            self.stopped = found[1]
            return text[: found[0]]
        safe = len(text) if last else safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]
