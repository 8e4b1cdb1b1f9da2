"""Decides what each step computes. Holds no tensors and does no I/O.

Sequences rank by priority and then by arrival, and take slots only as they use them. When the pool runs dry, the
last in rank gives its slots up and is recomputed later, so the first always moves on. Prompts share what decoding
leaves of a step: the first in rank is sure of a part, and the rest goes to the shortest.
"""

import math
from bisect import insort
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

from tgi_backends.checkpoints.beacon import peak_entries
from tgi_backends.checkpoints.config import ModelConfig
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.telemetry import Counts
from tgi_backends.engine.waiting import WaitingQueue, by_rank, may_displace
from tgi_backends.models.plan import LAST_SAMPLED, CachedPrefix, Condensation, StepPlan

# Slots left for each running sequence when another is admitted, so that it is not pre-empted at once.
_HEADROOM = 8
_SENIOR_SHARE = 0.25  # of a step's prompt tokens, kept for the prompt that is first in rank


@dataclass(frozen=True)
class Budget:
    rows: int
    outputs: int
    sequences: int


class Work(NamedTuple):
    """A sequence's share of a step. Its output rows are `scored` rows of its prompt, then `sampled` rows."""

    sequence: Sequence
    start: int  # the index of the first token
    tokens: list[int]
    position: int
    scored: int
    sampled: int  # above 1 when the tokens end in a draft


class Scheduler:
    def __init__(self, config: ModelConfig, pool: SlotPool, budget: Budget, pacer: Pacer) -> None:
        self.pool = pool
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # by rank
        self.counts = Counts()
        self.most_running: int | None = None  # for a while, fewer than the budget allows
        self._config = config
        self._window = config.beacon.window if config.beacon else 0
        self._budget = budget
        self._pacer = pacer
        self._table_rows = list(reversed(range(budget.sequences)))
        # Of the step being planned.
        self._plan = StepPlan()
        self._works: list[Work] = []
        self._prompts: list[Sequence] = []  # running, with more than one token left
        self.admitted: list[Sequence] = []
        self._rows_left = self._outputs_left = 0
        self._allowance = 0.0  # what the pacer still allows
        self.prompt_weight = 0.0  # of the tokens past each sequence's first, as the pacer counts them
        self.prompt_works = 0

    def add(self, sequence: Sequence) -> None:
        self._look_up(sequence)
        self.pool.release(sequence)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends."""
        if sequence.table_row is not None:
            self._stop(sequence)
        else:
            self.waiting.discard(sequence)

    def retract(self, sequence: Sequence, rows: int) -> None:
        """Forget the entries of a draft's wrong tokens."""
        sequence.fed -= rows
        sequence.entries -= rows

    def schedule(self) -> tuple[StepPlan, list[Work]]:
        self._plan, self._works, self.admitted = StepPlan(), [], []
        self.prompt_weight = self.prompt_works = 0
        self._admit_first_in_rank()
        # A step is kept short if someone gets a token at its end. Long prompts alone run faster in whole steps.
        allowance = self._pacer.allowance(len(self.running))
        is_awaited = any(one.tokens_left <= allowance and not one.paused for one in chain(self.running, self.waiting))
        self._allowance = allowance if is_awaited else math.inf
        # Each running sequence's first row is set aside, so that prompts cannot crowd out streams.
        self._rows_left = self._budget.rows - len(self.running)
        self._outputs_left = self._budget.outputs - len(self.running)
        still_running = len(self.running)
        steady: list[Sequence] = []
        self._prompts = []
        for sequence in self.running:  # which may shrink from its end meanwhile
            known = len(sequence.tokens)
            if sequence.paused or known + sequence.unread >= sequence.longest:
                continue
            is_plain = not (sequence.ratio or sequence.drafter or sequence.scores_prompt)
            if is_plain and sequence.prompt_length <= sequence.fed >= known - 1 and sequence.fed < len(sequence.slots):
                steady.append(sequence)
            elif sequence.fed >= known - 1:
                self._advance(sequence)
            elif self._reserve(sequence):
                self._prompts.append(sequence)
        self._share_among_prompts(admits=len(self.running) == still_running)

        steady_works = self._decode(steady)
        self._works.sort(key=lambda work: len(work.tokens) > 1)
        for sequence, _, tokens, position, scored, sampled in self._works:
            assert sequence.table_row is not None
            slots = sequence.slots[position : position + len(tokens)]
            self._plan.add(sequence.table_row, tokens, position, slots, sequence.prompt_length, scored + sampled)
        return self._plan, steady_works + self._works

    def _decode(self, sequences: list[Sequence]) -> list[Work]:
        """What `_advance` does for sequences that feed one token into a slot that they have, in bulk."""
        tokens = [one.tokens[one.fed] if one.fed < len(one.tokens) else LAST_SAMPLED for one in sequences]
        positions = [one.fed for one in sequences]
        self._plan.start_with_single_rows(
            [one.table_row or 0 for one in sequences],
            tokens,
            positions,
            [one.slots[one.fed] for one in sequences],
            [one.prompt_length for one in sequences],
        )
        for one in sequences:
            one.fed = one.entries = one.fed + 1
            one.unread += 1
        fields = zip(sequences, positions, [[token] for token in tokens], positions, repeat(0), repeat(1))
        return list(map(tuple.__new__, repeat(Work), fields))  # twice as fast as calling `Work`

    def _admit_first_in_rank(self) -> None:
        """It may displace others, so it comes before any of them is planned for."""
        first = next((one for one in self.waiting if not (one.unread or one.paused)), None)
        if first is None:
            return
        self._prompts = [one for one in self.running if one.fed < len(one.tokens) - 1 and not one.paused]
        if self._prompts and self._prompts[0].rank < first.rank and self._has_place():
            self._look_up(first)
            fits = self._fits(first)
            self.pool.release(first)
            if fits:
                return  # it starts when a step has rows for it
        is_privileged = first.overdue or any(first.priority < one.priority for one in self.running)
        self._admit(first, self._victims(first) if is_privileged else [])

    def _victims(self, sequence: Sequence) -> list[Sequence]:
        """Those that it may displace, if it is sure to fit without them."""
        victims = [one for one in self.running if may_displace(sequence, one)]
        others = (one for one in self.running if not may_displace(sequence, one))
        kept = sum(len(one.slots) + len(one.duplicates) + self._shortfall(one) + _HEADROOM for one in others)
        return victims if kept + self._shortfall(sequence) <= self.pool.size else []

    def _share_among_prompts(self, admits: bool) -> None:
        senior = self._prompts[0] if self._prompts else None
        kept_rows, kept_allowance = 0, 0.0
        if senior:
            kept_rows = min(int(_SENIOR_SHARE * self._rows_left), senior.tokens_left - 1)
            kept_allowance = min(_SENIOR_SHARE * self._allowance, kept_rows * self._pacer.weight(senior.entries))
        self._rows_left -= kept_rows
        self._allowance -= kept_allowance
        waiting = list(self.waiting) if admits and self._has_place() else []
        room = self._room() if waiting else 0
        # Prompts of about the same length keep their order of arrival.
        for sequence in sorted(self._prompts + waiting, key=lambda one: (one.priority, one.tokens_left.bit_length())):
            if sequence is senior:
                self._rows_left += kept_rows
                self._allowance += kept_allowance
            elif sequence.table_row is None:
                has_rows = min(self._rows_left, self._outputs_left, self._allowance) >= 1
                if not (has_rows and self._wanted(sequence) <= room and self._admit(sequence, [])):
                    continue
                self._prompts.append(sequence)
                self._allowance -= 1
                self._rows_left -= 1
                self._outputs_left -= 1
                room -= self._shortfall(sequence) + _HEADROOM
            self._advance(sequence)

    def _admit(self, sequence: Sequence, victims: list[Sequence]) -> bool:
        if sequence.unread or sequence.paused or not (victims or self._has_place()):
            return False
        self._look_up(sequence)
        can_start = not any(_computes_next_token(other, sequence) for other in self._prompts)
        while can_start and not (self._has_place() and self._fits(sequence)):
            if can_start := bool(victims):
                self._preempt(victims.pop())
        if not can_start:
            self.pool.release(sequence)
            return False
        self.waiting.start(sequence)
        insort(self.running, sequence, key=by_rank)
        self.admitted.append(sequence)
        sequence.table_row = self._table_rows.pop()
        self._plan.adapters[sequence.table_row] = sequence.adapter
        if sequence.shared:
            self._plan.prefixes.append(CachedPrefix(sequence.table_row, sequence.slots[:]))
        self.counts.prompt_tokens += len(sequence.tokens)
        self.counts.prefix_hit_tokens += sequence.shared
        return True

    def _look_up(self, sequence: Sequence) -> None:
        self.pool.attach(sequence, 0 if sequence.scores_prompt else len(sequence.tokens) - 1)
        sequence.reused = sequence.shared

    def _has_place(self) -> bool:
        return bool(self._table_rows) and len(self.running) != self.most_running

    def _fits(self, sequence: Sequence) -> bool:
        return self._wanted(sequence) <= self._room()

    def _wanted(self, sequence: Sequence) -> int:
        """The slots that a waiting sequence needs besides those that it found in the prefix cache."""
        return peak_entries(self._config, len(sequence.tokens), sequence.ratio) - sequence.reused

    def _room(self) -> int:
        return self.pool.available - sum(self._shortfall(one) + _HEADROOM for one in self.running)

    def _shortfall(self, sequence: Sequence) -> int:
        """The slots that it still needs for the tokens that it has."""
        if sequence.fed >= len(sequence.tokens):
            return 0
        return max(peak_entries(self._config, len(sequence.tokens), sequence.ratio) - len(sequence.slots), 0)

    def _reserve(self, sequence: Sequence) -> bool:
        """Get slots for the most that a prompt may compute in this step, while those that may give way are unplanned."""
        if not self._open_window(sequence):
            return False
        most = min(sequence.tokens_left, self._budget.rows, self._window_room(sequence))
        return self._grow(sequence, sequence.entries + int(most))

    def _window_room(self, sequence: Sequence) -> float:
        return sequence.condensed + self._window - sequence.entries if sequence.ratio else math.inf

    def _open_window(self, sequence: Sequence) -> bool:
        return self._window_room(sequence) > 0 or self._condense(sequence)

    def _advance(self, sequence: Sequence) -> None:
        if not self._open_window(sequence):
            return
        start, known = sequence.fed, len(sequence.tokens)
        weight = self._pacer.weight(sequence.entries)
        extra_rows = int(min(self._rows_left, self._allowance / weight, self._window_room(sequence) - 1))
        if sequence.scores_prompt:
            extra_rows = min(extra_rows, self._outputs_left)
        tokens = sequence.tokens[start : start + 1 + extra_rows] or [LAST_SAMPLED]
        sampled = int(start + len(tokens) >= known)
        if sequence.drafter and start == known - 1:
            room = min(extra_rows, self._outputs_left, sequence.longest - known - 1, self.pool.available - 1)
            tokens += sequence.drafter.propose(sequence.tokens, room)
            sampled = len(tokens)
        if not self._grow(sequence, sequence.entries + len(tokens)):
            return
        scored = len(tokens) - sampled if sequence.scores_prompt else 0
        self._works.append(Work(sequence, start, tokens, sequence.entries, scored, sampled))
        self._rows_left -= len(tokens) - 1
        self._allowance -= (len(tokens) - 1) * weight
        self.prompt_works += start < max(sequence.prompt_length, known - 1)
        if start < known - 1:
            self.prompt_weight += (len(tokens) - 1) * self._pacer.weight(sequence.entries + len(tokens) // 2)
        self._outputs_left -= max(scored + sampled - 1, 0)
        sequence.fed += len(tokens)
        sequence.entries += len(tokens)
        if sampled:
            sequence.unread += 1
            sequence.scores_prompt = False
        # A prompt that is being scored cannot resume from the cache. Were it to hold a cached copy of itself too,
        # it could run out of slots at the same place on every try.
        if start < sequence.prompt_length and not sequence.scores_prompt:
            self.pool.publish(sequence)

    def _condense(self, sequence: Sequence) -> bool:
        beacons = self._window // sequence.ratio
        if not self._grow(sequence, sequence.entries + beacons):
            return False
        assert sequence.table_row is not None
        slots = sequence.slots[sequence.entries : sequence.entries + beacons]
        self._plan.condensations.append(Condensation(sequence.table_row, sequence.condensed, sequence.ratio, slots))
        self.pool.drop(sequence, sequence.condensed, sequence.entries)
        sequence.entries = sequence.condensed = sequence.condensed + beacons
        return True

    def _grow(self, sequence: Sequence, entries: int) -> bool:
        """Get slots, from those last in rank if need be. False if the sequence itself had to give way."""
        while not self.pool.grow(sequence, entries):
            self._preempt(last := self.running[-1])
            if last is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.add(sequence)
        self.counts.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        assert sequence.table_row is not None
        self.running.remove(sequence)
        self._table_rows.append(sequence.table_row)
        sequence.table_row = None
        self.pool.release(sequence)


def _computes_next_token(other: Sequence, sequence: Sequence) -> bool:
    """Whether `other` will soon cache the first token that `sequence` lacks, so that waiting saves the work."""
    at = sequence.shared
    return (
        sequence.node is not None
        and not sequence.scores_prompt
        and other.shared <= at < len(sequence.tokens) - 1
        and other.priority <= sequence.priority
        and other.tokens_left <= 2 * sequence.tokens_left
        and other.cache_scope == sequence.cache_scope
        and other.tokens[: at + 1] == sequence.tokens[: at + 1]
    )
