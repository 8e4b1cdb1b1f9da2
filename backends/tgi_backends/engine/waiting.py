"""The sequences that wait to run, in order of rank, and the ageing that keeps any of them from starving."""

from bisect import insort
from collections.abc import Iterator
from operator import attrgetter

from tgi_backends.engine.sequence import Sequence

# So many later arrivals may start before the oldest waiting sequence. Only that one ages, or else
# all of a long queue would become overdue at once, and priorities would have no effect.
PATIENCE = 32

by_rank = attrgetter("rank")


class WaitingQueue:
    def __init__(self) -> None:
        self._sequences: list[Sequence] = []

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=by_rank)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)

    def start(self, sequence: Sequence) -> None:
        """Take out a sequence that is about to run, perhaps ahead of its turn."""
        oldest = min(self._sequences, key=attrgetter("arrival"))
        self._sequences.remove(sequence)
        if oldest is not sequence:
            oldest.overtaken += 1
            if oldest.overtaken == PATIENCE:
                self._sequences.remove(oldest)
                oldest.overdue = True
                self.add(oldest)


def may_displace(waiting: Sequence, running: Sequence) -> bool:
    """Whether `running` is to be pre-empted, if that lets `waiting` start."""
    has_cause = waiting.priority < running.priority or (waiting.overdue and waiting.arrival < running.arrival)
    return has_cause and waiting.rank < running.rank
