"""Which sequences run and which wait: admission and pre-emption.

A sequence's `rank` is its place in line, by priority and then by arrival. It takes KV slots only as it uses them. When
none is left, the last in line is pre-empted and recomputed later, so the first always moves on.
"""

from bisect import insort

from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.telemetry import Counts
from tgi_backends.engine.waiting import WaitingQueue, by_rank, may_displace
from tgi_backends.engine.windows import WindowPool
from tgi_backends.specs.cache import peak_cache_length

# Slots left for each running sequence when another is admitted, so that it is not pre-empted at once.
_HEADROOM = 8


class Queues:
    def __init__(self, pool: SlotPool, max_sequences: int, counts: Counts) -> None:
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # by rank
        self.most_running: int | None = None  # a lower limit for a while, after a large batch has failed
        self._pool = pool
        self._counts = counts
        self._table_rows = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence) -> None:
        self._look_up(sequence)  # only to learn how much of it is cached
        self._pool.release(sequence)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.table_row is None:
            self.waiting.discard(sequence)
            return
        self.running.remove(sequence)
        self._table_rows.append(sequence.table_row)
        sequence.table_row = None
        self._pool.release(sequence)

    def admit_first_in_rank(self) -> Sequence | None:
        """Admit the first waiting sequence, unless it fits without pre-emption and a prompt ahead of it still runs."""
        first = next((one for one in self.waiting if not (one.in_flight or one.paused)), None)
        if first is None:
            return None
        prompts = [one for one in self.running if one.is_prefilling and not one.paused]
        if prompts and prompts[0].rank < first.rank and self.has_free_row():
            self._look_up(first)
            fits = self._fits(first)
            self._pool.release(first)
            if fits:
                return None  # it starts when a step has tokens to spare
        is_privileged = first.overdue or any(first.priority < one.priority for one in self.running)
        return first if self.admit(first, prompts, self._victims(first) if is_privileged else []) else None

    def admit(self, sequence: Sequence, prompts: list[Sequence], victims: list[Sequence]) -> bool:
        """Start it if it fits, pre-empting `victims` from the last. It waits if one of `prompts` has its prefix."""
        if sequence.in_flight or sequence.paused or not (victims or self.has_free_row()):
            return False
        self._look_up(sequence)
        can_start = not any(_computes_next_token(other, sequence) for other in prompts)
        while can_start and not (self.has_free_row() and self._fits(sequence)):
            if can_start := bool(victims):
                self._preempt(victims.pop())
        if not can_start:
            self._pool.release(sequence)
            return False
        if self._pool.windows:
            self._pool.windows.start(sequence)
        self.waiting.start(sequence)
        insort(self.running, sequence, key=by_rank)
        sequence.table_row = self._table_rows.pop()
        self._counts.prompt_tokens += len(sequence.tokens)
        self._counts.prefix_hit_tokens += sequence.cached_tokens
        return True

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Get it `length` slots, pre-empting the last in rank if need be. False if that was the sequence itself."""
        while not self._pool.grow(sequence, length):
            self._preempt(last := self.running[-1])
            if last is sequence:
                return False
        return True

    def has_free_row(self) -> bool:
        return bool(self._table_rows) and len(self.running) != self.most_running

    def candidates(self) -> list[Sequence]:
        """The waiting sequences, but for those that lack a table row or window slots."""
        if not (self.waiting and self.has_free_row()):
            return []
        if not (windows := self._pool.windows):
            return list(self.waiting)
        room = windows.available - _promised_window_slots(windows, self.running)
        return [one for one in self.waiting if windows.peak(one) <= room]

    def unreserved_slots(self) -> int:
        """The slots that are not promised to a running sequence."""
        return self._pool.available - sum(map(self._promised, self.running))

    def slots_needed(self, sequence: Sequence) -> int:
        """The slots that a waiting sequence needs besides those that it found in the prefix cache."""
        return self._peak(sequence) - sequence.cached_tokens

    def _fits(self, sequence: Sequence) -> bool:
        windows = self._pool.windows
        if windows and windows.peak(sequence) > windows.available - _promised_window_slots(windows, self.running):
            return False
        return self.slots_needed(sequence) <= self.unreserved_slots()

    def _victims(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences that it may pre-empt, or none if it would not fit even then."""
        others = [one for one in self.running if not may_displace(sequence, one)]
        kept = sum(len(one.slots) + len(one.duplicates) + self._promised(one) for one in others)
        fits = kept + self._peak(sequence) <= self._pool.size
        if fits and (windows := self._pool.windows):
            kept = sum(len(one.window_slots) for one in others) + _promised_window_slots(windows, others)
            fits = kept + windows.peak(sequence) <= windows.size
        return [one for one in self.running if fits and may_displace(sequence, one)]

    def _look_up(self, sequence: Sequence) -> None:
        self._pool.attach(sequence, 0 if sequence.scores_prompt else len(sequence.tokens) - 1)
        sequence.cached_tokens = sequence.shared

    def _peak(self, sequence: Sequence) -> int:
        return peak_cache_length(len(sequence.tokens), sequence.compression)

    def _promised(self, sequence: Sequence) -> int:
        """The slots set aside for the rest of its prompt, and a few for its output."""
        if sequence.computed >= len(sequence.tokens):
            return _HEADROOM
        return max(self._peak(sequence) - len(sequence.slots), 0) + _HEADROOM

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence)
        self._counts.preemptions += 1


def _promised_window_slots(windows: WindowPool, running: list[Sequence]) -> int:
    prompts = (one for one in running if one.is_prefilling)
    return sum(max(windows.peak(one) - len(one.window_slots), 0) for one in prompts) + _HEADROOM * len(running)


def _computes_next_token(other: Sequence, sequence: Sequence) -> bool:
    """Whether `other` will soon cache the first token that `sequence` lacks, so that waiting saves the work."""
    at = sequence.shared
    return (
        sequence.node is not None
        and not sequence.scores_prompt
        and other.shared <= at < len(sequence.tokens) - 1
        and other.priority <= sequence.priority
        and other.tokens_left <= 2 * sequence.tokens_left
        and other.cache_keys(0, at + 1) == sequence.cache_keys(0, at + 1)
    )
