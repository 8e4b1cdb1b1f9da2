"""Splits a reply, as it arrives, into thinking and answer."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from tgi_router.chat.reasoning.plan import ReasoningPlan
from tgi_router.outputs.markers import safe_length

_MOST_SPACE = 16  # characters of white space that are held back for a marker that may follow


class Part(NamedTuple):
    kind: Literal["thinking", "framing", "answer"]  # framing is the markers, and the line breaks beside them
    text: str


class _Phase(Enum):
    BETWEEN = auto()  # a marker may come, as at the start
    THINKING = auto()
    FRAMED_ANSWER = auto()
    ANSWER = auto()  # to the end


class ReasoningParser:
    """Every character comes out in one part, in order, and of the same kind however the text is cut."""

    def __init__(self, plan: ReasoningPlan) -> None:
        self._format = spoken = plan.markers.spoken
        # What follows if no marker does. A model may repeat an opening that its prompt had.
        self._phase, self._otherwise = _Phase.BETWEEN, _Phase.THINKING if plan.opened else _Phase.ANSWER
        self._next = {spoken.opening: _Phase.THINKING}
        self._held = ""
        self._after_marker = plan.opened
        self._pushed = 0
        self.tokens = 0  # of the thinking, with its markers
        if not plan.opened:
            self._expect_answer()

    def push(self, text: str, last: bool) -> list[Part]:
        """`text` is one token's."""
        self._pushed += 1
        self._held += text
        parts: list[Part] = []
        phase = None
        while phase is None or self._held:
            phase, length = self._phase, len(self._held)
            self._advance(parts, last)
            if _Phase.THINKING in (phase, self._phase):
                self.tokens = self._pushed
            if (phase, length) == (self._phase, len(self._held)):
                break
        return parts

    def skip(self, texts: list[str]) -> Literal["thinking", "answer"] | None:
        """The kind of tokens that are far from any marker, and need not be pushed. None if they must be."""
        if self._held or self._after_marker:
            return None
        if self._phase is not _Phase.THINKING:
            return "answer" if self._phase is _Phase.ANSWER else None
        for text in texts:
            if self._format.closing[0] in text or text.endswith("\n"):
                return None
        self.tokens = self._pushed = self._pushed + len(texts)
        return "thinking"

    def is_thinking_after(self, text: str) -> bool:
        self.push(text, last=False)
        return self._phase is _Phase.THINKING or (self._phase, self._otherwise) == (_Phase.BETWEEN, _Phase.THINKING)

    def _advance(self, parts: list[Part], last: bool) -> None:
        if self._after_marker and self._phase is not _Phase.FRAMED_ANSWER:
            self._give(parts, "framing", len(self._held) - len(self._held.lstrip("\n")))
            self._after_marker = not self._held
        if self._phase is _Phase.BETWEEN:
            self._choose(parts, last)
        elif self._phase is _Phase.THINKING:
            self._read_until(parts, "thinking", self._format.closing, last)
        elif self._phase is _Phase.FRAMED_ANSWER:
            self._read_until(parts, "answer", self._format.answer_closing, last)
        else:
            self._give(parts, "answer", len(self._held))

    def _choose(self, parts: list[Part], last: bool) -> None:
        space = min(len(self._held) - len(self._held.lstrip()), _MOST_SPACE)
        text = self._held[space:]
        if marker := next((marker for marker in self._next if text.startswith(marker)), None):
            self._give(parts, "framing", space + len(marker))
            self._phase, self._after_marker = self._next[marker], True
        elif last or not any(marker.startswith(text) for marker in self._next):
            self._phase = self._otherwise

    def _read_until(self, parts: list[Part], kind: Literal["thinking", "answer"], closing: str, last: bool) -> None:
        held = self._held
        found = held.find(closing)
        end = found if found >= 0 else len(held) if last else safe_length(held, [closing])
        length = max(len(held[:end].rstrip("\n")), end - _MOST_SPACE) if kind == "thinking" else end
        self._give(parts, kind, length)
        if found >= 0:
            self._give(parts, "framing", end - length + len(closing))
            self._phase, self._after_marker = _Phase.BETWEEN, True
            self._expect_answer()
        elif last:
            self._give(parts, "framing", end - length)

    def _expect_answer(self) -> None:
        self._otherwise = _Phase.ANSWER
        following = {self._format.header: _Phase.BETWEEN, self._format.answer_opening: _Phase.FRAMED_ANSWER}
        self._next |= {marker: phase for marker, phase in following.items() if marker}

    def _give(self, parts: list[Part], kind: Literal["thinking", "framing", "answer"], length: int) -> None:
        if length:
            parts.append(Part(kind, self._held[:length]))
            self._held = self._held[length:]
