"""Splits an answer, as it arrives, into plain text and calls. The grammar has already held the calls to their form."""

import secrets
import string

from tgi_router.chat.events import CallArguments, CallStart, Event, Text
from tgi_router.chat.tools.argument_readers import JsonReader, KeyedReader
from tgi_router.chat.tools.markup import STAND_IN
from tgi_router.chat.tools.plan import ToolPlan
from tgi_router.outputs.markers import find_first, initials, safe_length

_ID_LENGTH = 9  # letters and digits, which Mistral's templates insist on
_MOST_SPACE = 16  # characters of white space that are held back for a call that may follow


class CallParser:
    """Reads text in which the special tokens of `plan.markup.stand_ins` are those stand-ins."""

    def __init__(self, plan: ToolPlan) -> None:
        self._plan = plan
        self._heads = plan.heads
        self._tags = {tag for tag in plan.tags.values() if tag}
        self._initials = initials(self._tags)
        self._held = ""
        self._at_start = True
        self._in_calls = plan.required
        self._arguments: JsonReader | KeyedReader | None = None
        self.calls = 0

    def push(self, text: str, last: bool) -> list[Event]:
        self._held += text
        events: list[Event] = []
        if not self._in_calls:
            self._read_text(events, last)
        while self._in_calls and (self._arguments or self._read_name(events)):
            assert self._arguments
            part, self._held = self._arguments.read(self._held)
            events += [CallArguments(self.calls - 1, part)] if part else []
            if not self._arguments.done:
                break
            self._arguments = None
        if last and not self.calls and not self._plan.required:  # it was cut short before it named a tool
            self._give_text(events, len(self._held))
        return events

    def passes(self, text: str) -> bool:
        """Whether the text is far from any call, so that it need not be pushed."""
        return not (self._held or self._at_start or self._in_calls) and self._initials.isdisjoint(text)

    def _read_text(self, events: list[Event], last: bool) -> None:
        held = self._held
        if self._at_start:
            begun = held.lstrip()
            self._in_calls = (begun if self._plan.answer else held).startswith(self._heads.untagged_starts)
            may_start = any(start.startswith(begun) for start in (*self._heads.untagged_starts, *self._tags))
            if self._in_calls or (may_start and not last and len(held) - len(begun) <= _MOST_SPACE):
                return
        found = find_first(held, self._tags)
        length = found[0] if found else len(held) if last else safe_length(held, self._tags)
        if found and self._at_start and held[:length].isspace():
            length = 0
        self._in_calls, self._at_start = bool(found), False
        self._give_text(events, length)

    def _give_text(self, events: list[Event], length: int) -> None:
        text, self._held = STAND_IN.sub("", self._held[:length]), self._held[length:]
        events += [Text(text)] if text else []

    def _read_name(self, events: list[Event]) -> bool:
        if not (found := (self._heads.next if self.calls else self._heads.first).match(self._held)):
            return False
        name, spoken = self._heads.names[found["name"]], self._plan.spoken
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        events.append(CallStart(self.calls, call_id, name))
        self.calls += 1
        self._held = self._held[found.end() :]
        if spoken.keyed:
            closers = "".join(text[:1] for text in spoken.betweens + spoken.closings)
            self._arguments = KeyedReader(spoken.keyed, self._plan.argument_types(name), closers)
        else:
            self._arguments = JsonReader()
        return True
