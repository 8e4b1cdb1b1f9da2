"""The smaller KV cache of the layers that see only a window of tokens. Its slots are called window slots.

A token has a slot in the main pool and, while it is in its sequence's window, a window slot too. Each window slot is
free, held by sequences, or idle: out of every window, and kept for the prefix cache until it is needed.
"""

from collections import OrderedDict
from collections.abc import Iterable

from tgi_backends.engine.sequence import Sequence


class WindowPool:
    def __init__(self, size: int, window: int, step_tokens: int) -> None:
        assert size >= window + step_tokens, "a sequence must be able to run alone"
        self.size = size
        self._window = window
        self._step_tokens = step_tokens
        self._free = list(reversed(range(size)))
        self._holders = [0] * size
        # Which window slot has the same token as which slot of the main pool, in both directions.
        self._by_slot: dict[int, int] = {}
        self._slot_of: dict[int, int] = {}
        # The idle ones, least recently used first. Hits are likeliest where a prompt, an answer or an earlier hit
        # ended, so the windows before such ends have a queue of their own, which a long prompt cannot flush.
        self._ends: OrderedDict[int, None] = OrderedDict()
        self._middles: OrderedDict[int, None] = OrderedDict()

    @property
    def idle(self) -> int:
        return len(self._ends) + len(self._middles)

    @property
    def available(self) -> int:
        return len(self._free) + self.idle

    def peak(self, sequence: Sequence) -> int:
        """The most that it holds on the way to its next token."""
        return min(len(sequence.tokens), self._window + self._step_tokens)

    def longest_hit(self, slots: list[int]) -> int:
        """The length of the longest start of a cached prefix whose last window is still here."""
        stop = len(slots)
        while True:
            window = range(self._first_seen_from(stop), stop)
            missing = next((position for position in window if slots[position] not in self._by_slot), None)
            if missing is None:
                return stop
            stop = missing

    def start(self, sequence: Sequence) -> None:
        """Hold the window at the end of its hit in the prefix cache."""
        seen = sequence.slots[self._first_seen_from(sequence.computed) :]
        sequence.window_slots = [self._by_slot[slot] for slot in seen]
        for window_slot in sequence.window_slots:
            self._wake(window_slot)
            self._holders[window_slot] += 1

    def extend(self, sequence: Sequence, slots: list[int]) -> None:
        """Give a window slot to each of the `slots` that it has just taken."""
        self.forget(slots)
        for slot in slots:
            window_slot = self._free.pop() if self._free else self._evict()
            self._holders[window_slot] = 1
            sequence.window_slots.append(window_slot)
            if sequence.node:
                self._by_slot[slot], self._slot_of[window_slot] = window_slot, slot

    def slide(self, sequence: Sequence) -> None:
        """Let go of what its next token cannot see. It must have no tokens in the step that is being planned."""
        passed = range(sequence.window_start, self._first_seen_from(sequence.computed))
        for position, window_slot in zip(passed, sequence.window_slots, strict=False):
            # Two windows, since the next prompt may differ from this one a little before its end.
            is_end = position < sequence.cached_tokens or 0 < sequence.prompt_length - position <= 2 * self._window
            self._let_go(window_slot, self._ends if is_end else self._middles)
        del sequence.window_slots[: len(passed)]

    def release(self, sequence: Sequence) -> None:
        for window_slot in reversed(sequence.window_slots):  # so that a prefix is evicted from its end
            self._let_go(window_slot, self._ends)
        sequence.window_slots = []

    def refresh(self, cached: list[int], duplicates: list[int]) -> None:
        """Tokens in the prefix cache were computed again, perhaps for lack of window slots. They get the new ones."""
        for slot, duplicate in zip(cached, duplicates, strict=True):
            if (window_slot := self._by_slot.pop(duplicate, None)) is not None:
                self.forget([slot])
                self._by_slot[slot], self._slot_of[window_slot] = window_slot, slot

    def forget(self, slots: Iterable[int]) -> None:
        """These slots of the main pool no longer have the tokens that they had."""
        for slot in slots:
            if (window_slot := self._by_slot.pop(slot, None)) is not None:
                del self._slot_of[window_slot]
                if not self._holders[window_slot]:
                    self._wake(window_slot)
                    self._free.append(window_slot)

    def _first_seen_from(self, position: int) -> int:
        return max(position - self._window + 1, 0)

    def _let_go(self, window_slot: int, queue: OrderedDict[int, None]) -> None:
        self._holders[window_slot] -= 1
        if self._holders[window_slot]:
            return
        if window_slot in self._slot_of:
            queue[window_slot] = None
        else:
            self._free.append(window_slot)

    def _wake(self, window_slot: int) -> None:
        self._ends.pop(window_slot, None)
        self._middles.pop(window_slot, None)

    def _evict(self) -> int:
        window_slot, _ = max(self._middles, self._ends, key=len).popitem(last=False)
        del self._by_slot[self._slot_of.pop(window_slot)]
        return window_slot
