"""Decides what each step computes. Holds no tensors and does no I/O.

Sequences are served in order of arrival, and take slots only as they use them. When the pool runs dry, the newest
gives its slots up and is recomputed later, so the oldest always moves on and nothing starves.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

from tgi_backends.checkpoints.beacon import peak_entries
from tgi_backends.checkpoints.config import ModelConfig
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.sequence import Sequence
from tgi_backends.models.plan import LAST_SAMPLED, CachedPrefix, Condensation, StepPlan

# Slots left for each running sequence when another is admitted, so that it is not pre-empted at once.
_HEADROOM = 8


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
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.admitted_tokens = 0
        self.reused_tokens = 0
        self.most_running: int | None = None  # for a while, fewer than the budget allows
        self._config = config
        self._window = config.beacon.window if config.beacon else 0
        self._budget = budget
        self._pacer = pacer
        self._table_rows = list(reversed(range(budget.sequences)))
        # Of the step being planned.
        self._plan = StepPlan()
        self._works: list[Work] = []
        self._rows_left = self._outputs_left = 0
        self._allowance = 0.0  # what the pacer still allows
        self.prompt_weight = 0.0  # of the tokens past each sequence's first, as the pacer counts them

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends."""
        if sequence.table_row is not None:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def retract(self, sequence: Sequence, rows: int) -> None:
        """Forget the entries of a draft's wrong tokens."""
        sequence.fed -= rows
        sequence.entries -= rows

    def schedule(self) -> tuple[StepPlan, list[Work]]:
        self._plan, self._works = StepPlan(), []
        decoding = any(len(sequence.tokens) - sequence.fed <= 1 and not sequence.paused for sequence in self.running)
        self._allowance = self._pacer.allowance(len(self.running)) if decoding else math.inf
        self.prompt_weight = 0
        # Each running sequence's first row is set aside, so that prompts cannot crowd out streams.
        self._rows_left = self._budget.rows - len(self.running)
        self._outputs_left = self._budget.outputs - len(self.running)
        still_running = len(self.running)
        steady: list[Sequence] = []
        for sequence in self.running:  # which may shrink from its end meanwhile
            known = len(sequence.tokens)
            if sequence.paused or known + sequence.unread >= sequence.longest:
                continue
            is_plain = not (sequence.ratio or sequence.drafter or sequence.scores_prompt)
            if is_plain and sequence.prompt_length <= sequence.fed >= known - 1 and sequence.fed < len(sequence.slots):
                steady.append(sequence)
            else:
                self._advance(sequence)
        if len(self.running) == still_running:
            while self.waiting and min(self._rows_left, self._outputs_left, self._allowance) >= 1:
                if not self._admit(self.waiting[0]):
                    break
                self._allowance -= 1
                self._rows_left -= 1
                self._outputs_left -= 1
                self._advance(self.running[-1])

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

    def _admit(self, sequence: Sequence) -> bool:
        if sequence.unread or not self._table_rows or len(self.running) == self.most_running:
            return False
        self.pool.attach(sequence, 0 if sequence.scores_prompt else len(sequence.tokens) - 1)
        promised = sum(self._shortfall(other) + _HEADROOM for other in self.running)
        if self._shortfall(sequence) + promised > self.pool.available:
            self.pool.release(sequence)
            return False
        self.running.append(self.waiting.popleft())
        sequence.table_row = self._table_rows.pop()
        self._plan.adapters[sequence.table_row] = sequence.adapter
        if sequence.shared:
            self._plan.prefixes.append(CachedPrefix(sequence.table_row, sequence.slots[:]))
        self.admitted_tokens += len(sequence.tokens)
        self.reused_tokens += sequence.shared
        return True

    def _shortfall(self, sequence: Sequence) -> int:
        """The slots that it still needs for the tokens that it has."""
        if sequence.fed >= len(sequence.tokens):
            return 0
        return max(peak_entries(self._config, len(sequence.tokens), sequence.ratio) - len(sequence.slots), 0)

    def _advance(self, sequence: Sequence) -> None:
        start, known = sequence.fed, len(sequence.tokens)
        weight = self._pacer.weight(sequence.entries)
        extra_rows = int(min(self._rows_left, self._allowance / weight))
        if sequence.scores_prompt:
            extra_rows = min(extra_rows, self._outputs_left)
        if sequence.ratio:
            if sequence.entries - sequence.condensed == self._window and not self._condense(sequence):
                return
            extra_rows = min(extra_rows, sequence.condensed + self._window - sequence.entries - 1)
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
        """Get slots, from newer sequences if need be. False if the sequence itself had to give way."""
        while not self.pool.grow(sequence, entries):
            newest = self.running[-1]
            self._stop(newest)
            self.waiting.appendleft(newest)
            if newest is sequence:
                return False
        return True

    def _stop(self, sequence: Sequence) -> None:
        assert sequence.table_row is not None
        self.running.remove(sequence)
        self._table_rows.append(sequence.table_row)
        sequence.table_row = None
        self.pool.release(sequence)
