"""Finding markers, such as stop strings and the openings of tool calls, in text that arrives in pieces."""

from collections.abc import Callable, Collection


def initials(markers: Collection[str]) -> frozenset[str]:
    """A text with none of these characters, as most tokens are, needs no search."""
    return frozenset(marker[:1] for marker in markers)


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

    Once the text holds `until`, all of it passes. `is_thinking` is given each piece, and says whether the text then
    ends inside a model's thinking, where `until` does not count.
    """

    def __init__(
        self, stops: Collection[str], until: str = "", is_thinking: Callable[[str], bool] | None = None
    ) -> None:
        self._stops = stops
        self._is_thinking = is_thinking
        self._until = until
        self._held = ""
        self._initials = initials([*stops, until])
        self.stopped: str | None = None  # the stop string, once one is found

    def push(self, text: str, last: bool) -> str:
        if self.stopped:
            return ""
        until = "" if self._until and self._is_thinking and self._is_thinking(text) else self._until
        if not self._held and self._initials.isdisjoint(text):
            return text
        text, markers = self._held + text, [*self._stops, until] if until else self._stops
        found = find_first(text, markers)
        if found and until and until in text[: found[0] + len(found[1])]:
            self._stops, self._until, markers, found = (), "", (), None
        if found:
            self.stopped = found[1]
            return text[: found[0]]
        safe = len(text) if last else safe_length(text, markers)
        self._held = text[safe:]
        return text[:safe]
