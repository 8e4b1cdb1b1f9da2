"""Decides what each step computes. Holds no tensors and does no I/O.

Prompts share what decoding leaves of a step: the first in rank is sure of a part, and short ones come next.
"""

import math
from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.queues import Queues
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.telemetry import Counts
from tgi_backends.models.plan import LAST_SAMPLED, CachedPrefix, Compression, StepPlan
from tgi_backends.specs.model import ModelConfig

_SENIOR_SHARE = 0.25  # of a step's prompt tokens, kept for the prompt that is first in rank
_SHORT_STEPS = 3  # a prompt is short if it can end within so many steps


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
    def __init__(
        self, config: ModelConfig, pool: SlotPool, budget: Budget, pacer: Pacer, counts: Counts | None = None
    ) -> None:
        self.pool = pool
        self.counts = counts or Counts()
        self.queues = Queues(config, pool, budget.sequences, self.counts)
        self.waiting, self.running = self.queues.waiting, self.queues.running
        self._window = config.beacon.window if config.beacon else 0
        self._budget = budget
        self._pacer = pacer
        # Of the step being planned.
        self._plan = StepPlan()
        self._works: list[Work] = []
        self.admitted: list[Sequence] = []
        self._rows_left = self._outputs_left = 0
        self._allowance = 0.0  # what the pacer still allows
        self.prompt_weight = 0.0  # of the tokens past each sequence's first, as the pacer counts them
        self.prompt_works = 0

    def add(self, sequence: Sequence) -> None:
        self.queues.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends."""
        self.queues.remove(sequence)

    def retract(self, sequence: Sequence, rows: int) -> None:
        """Forget the entries of a draft's wrong tokens."""
        sequence.fed -= rows
        sequence.entries -= rows

    def schedule(self) -> tuple[StepPlan, list[Work]]:
        self._plan, self._works, self.admitted = StepPlan(), [], []
        self.prompt_weight = self.prompt_works = 0
        if first := self.queues.admit_first_in_rank():  # first, since it may pre-empt running sequences
            self._begin(first)
        # A step is kept short if someone gets a token at its end. Long prompts alone run faster in whole steps.
        allowance = self._pacer.allowance(len(self.running))
        is_awaited = any(one.tokens_left <= allowance and not one.paused for one in chain(self.running, self.waiting))
        self._allowance = allowance if is_awaited else math.inf
        # Each running sequence's first row is set aside, so that prompts cannot crowd out streams.
        self._rows_left = self._budget.rows - len(self.running)
        self._outputs_left = self._budget.outputs - len(self.running)
        still_running = len(self.running)
        steady: list[Sequence] = []
        prompts: list[Sequence] = []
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
                prompts.append(sequence)
        self._share_among(prompts, admits=len(self.running) == still_running)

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

    def _share_among(self, prompts: list[Sequence], admits: bool) -> None:
        senior = prompts[0] if prompts else None
        kept_rows, kept_allowance = 0, 0.0
        if senior:
            kept_rows = min(int(_SENIOR_SHARE * self._rows_left), senior.tokens_left - 1)
            kept_allowance = min(_SENIOR_SHARE * self._allowance, kept_rows * self._pacer.weight(senior.entries))
        self._rows_left -= kept_rows
        self._allowance -= kept_allowance
        waiting = list(self.waiting) if admits and self.queues.has_place() else []
        room = self.queues.room() if waiting else 0
        short = _SHORT_STEPS * (1 - _SENIOR_SHARE) * self._pacer.allowance(len(self.running))
        has_places_for_all = len(self.running) + len(waiting) <= self._budget.sequences

        def turn(one: Sequence) -> tuple[bool, int, int]:
            """A short prompt passes more urgent ones, unless it would take the place that one of them waits for."""
            may_pass = one.table_row is not None or has_places_for_all or one.priority <= waiting[0].priority
            # Prompts of about the same length keep their order of arrival.
            return not (may_pass and one.tokens_left <= short), one.priority, one.tokens_left.bit_length()

        for sequence in sorted(prompts + waiting, key=turn):
            if sequence is senior:
                self._rows_left += kept_rows
                self._allowance += kept_allowance
            elif sequence.table_row is None:
                has_rows = min(self._rows_left, self._outputs_left, self._allowance) >= 1
                if not (has_rows and self.queues.wanted(sequence) <= room and self.queues.admit(sequence, prompts, [])):
                    continue
                prompts.append(sequence)
                self._begin(sequence)
                self._allowance -= 1
                self._rows_left -= 1
                self._outputs_left -= 1
                room -= self.queues.wanted(sequence)
            self._advance(sequence)

    def _begin(self, sequence: Sequence) -> None:
        assert sequence.table_row is not None
        self.admitted.append(sequence)
        self._plan.adapters[sequence.table_row] = sequence.adapter
        if sequence.shared:
            self._plan.prefixes.append(CachedPrefix(sequence.table_row, sequence.slots[:]))

    def _reserve(self, sequence: Sequence) -> bool:
        """Get slots for the most that a prompt may compute in this step.

        Getting them can pre-empt other sequences, so it is done before any of those has rows in the plan.
        """
        if not self._open_window(sequence):
            return False
        most = min(sequence.tokens_left, self._budget.rows, self._window_room(sequence))
        return self.queues.grow(sequence, sequence.entries + int(most))

    def _window_room(self, sequence: Sequence) -> float:
        return sequence.compressed + self._window - sequence.entries if sequence.ratio else math.inf

    def _open_window(self, sequence: Sequence) -> bool:
        return self._window_room(sequence) > 0 or self._compress(sequence)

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
        if not self.queues.grow(sequence, sequence.entries + len(tokens)):
            return
        scored = len(tokens) - sampled if sequence.scores_prompt else 0
        self._works.append(Work(sequence, start, tokens, sequence.entries, scored, sampled))
        self._rows_left -= len(tokens) - 1
        self._allowance -= (len(tokens) - 1) * weight
        self.prompt_works += sequence.is_prefilling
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

    def _compress(self, sequence: Sequence) -> bool:
        beacons = self._window // sequence.ratio
        if not self.queues.grow(sequence, sequence.entries + beacons):
            return False
        assert sequence.table_row is not None
        slots = sequence.slots[sequence.entries : sequence.entries + beacons]
        self._plan.compressions.append(Compression(sequence.table_row, sequence.compressed, sequence.ratio, slots))
        self.pool.drop(sequence, sequence.compressed, sequence.entries)
        sequence.entries = sequence.compressed = sequence.compressed + beacons
        return True
