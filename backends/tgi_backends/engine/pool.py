"""The KV cache's slots. Each is free, held by the prefix cache, or private to one sequence."""

from tgi_backends.engine.prefix_cache import PrefixCache
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.windows import WindowPool

# Slots are handed out in runs while there are plenty, so that attention reads neighbouring memory.
_RUN = 16
_PLENTY = 64 * _RUN


class SlotPool:
    def __init__(self, size: int, shares_prefixes: bool, windows: WindowPool | None = None) -> None:
        self.size = size
        self.windows = windows
        self.cache = PrefixCache()
        self._shares_prefixes = shares_prefixes
        self._returned: list[int] = []
        self._never_used = 0  # slots from here on; they are taken last, so that their memory stays unmapped

    @property
    def free(self) -> int:
        return len(self._returned) + self.size - self._never_used

    @property
    def available(self) -> int:
        return self.free + self.cache.evictable_size

    @property
    def room(self) -> int:
        """How many more tokens every layer can store."""
        return min(self.available, self.windows.available) if self.windows else self.available

    def attach(self, sequence: Sequence, reusable: int) -> None:
        """Start a sequence with whatever the cache holds of its first `reusable` tokens."""
        if self._shares_prefixes:
            sequence.node, sequence.slots = self.cache.match(self.cache.root, sequence.cache_keys(0, reusable))
            while (hit := self._usable_hit(sequence)) < len(sequence.slots):
                self.cache.release(sequence.node)
                sequence.node, sequence.slots = self.cache.match(self.cache.root, sequence.cache_keys(0, hit))
            sequence.computed = sequence.cache_length = sequence.shared = len(sequence.slots)

    def _usable_hit(self, sequence: Sequence) -> int:
        hit = self.windows.longest_hit(sequence.slots) if self.windows else len(sequence.slots)
        return sequence.layout.last_cut(hit) if sequence.layout else hit

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Make sure that the sequence has `length` slots. Returns False if the pool has too few."""
        if self.windows:
            self.windows.slide(sequence)
        missing, room = length - len(sequence.slots), self.room
        if missing > room:
            return False
        if missing > 0:
            slots = self._take(max(missing, _RUN) if room > _PLENTY else missing)
            sequence.slots += slots
            if self.windows:
                self.windows.extend(sequence, slots)
        return True

    def drop(self, sequence: Sequence, start: int, stop: int) -> None:
        """Free a span of a sequence's private slots. Those after it close the gap."""
        self._returned += sequence.slots[start:stop]
        del sequence.slots[start:stop]

    def publish(self, sequence: Sequence) -> None:
        """Put the sequence's scheduled tokens in the prefix cache.

        Others may use them in the very same step, since a layer stores all of a step's keys before any token attends.
        """
        start, stop = sequence.shared, min(sequence.computed, len(sequence.tokens))
        if sequence.node and stop > start:
            keys, slots = sequence.cache_keys(start, stop), sequence.slots[start:stop]
            sequence.node, known = self.cache.insert(sequence.node, keys, slots)
            sequence.duplicates += slots[: len(known)]
            if self.windows:
                self.windows.refresh(known, slots[: len(known)])
            sequence.shared = stop

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        if sequence.node:
            self.cache.release(sequence.node)
        private = sequence.duplicates + sequence.slots[sequence.shared :]
        self._returned += private
        if self.windows:
            self.windows.forget(private)
            self.windows.release(sequence)
        sequence.node, sequence.slots, sequence.duplicates = None, [], []
        sequence.computed = sequence.cache_length = sequence.compressed = sequence.shared = 0

    def invalidate(self, sequence: Sequence, start: int) -> None:
        """Stop the prefix cache from matching the sequence's tokens from `start` on."""
        if start < len(sequence.tokens):
            self.cache.invalidate(sequence.cache_keys(0, start + 1))

    def _take(self, count: int) -> list[int]:
        reused = min(count, len(self._returned))
        slots = self._returned[len(self._returned) - reused :]
        del self._returned[len(self._returned) - reused :]
        fresh = min(count - reused, self.size - self._never_used)
        slots += range(self._never_used, self._never_used + fresh)
        self._never_used += fresh
        return slots + self.cache.evict(count - len(slots))
