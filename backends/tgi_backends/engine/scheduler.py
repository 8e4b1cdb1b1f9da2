"""Decides what each step computes. Holds no tensors and does no I/O.

Every decoding sequence gets its token, and chunks of prompts share the rest of the step's budget. The prompt that is
first in line, by priority and then by arrival, is sure of a part, and short ones come next.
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
from tgi_backends.models.layout import Layout
from tgi_backends.models.plan import LAST_SAMPLED, CachedPrefix, Compression, StepPlan, WindowPrefix

_FIRST_SHARE = 0.25  # of a step's prompt tokens, kept for the prompt that is first in line
_SHORT_STEPS = 3  # a prompt is short if it can end within so many steps


@dataclass(frozen=True)
class Budget:
    """The limits of one step."""

    tokens: int
    outputs: int  # tokens whose logits are computed
    sequences: int


class Work(NamedTuple):
    """A sequence's share of a step. Its last `scored + sampled` tokens get logits."""

    sequence: Sequence
    start: int  # the index of the first token
    tokens: list[int]
    position: int  # of the first token in the KV cache, which is `start` unless the cache is compressed
    scored: int  # tokens whose logits give the logprob of the prompt's next token
    sampled: int  # tokens whose logits are sampled from: 0 inside a prompt, and above 1 with a draft


class Scheduler:
    def __init__(self, pool: SlotPool, budget: Budget, pacer: Pacer, counts: Counts | None = None) -> None:
        self.pool = pool
        self.counts = counts or Counts()
        self.queues = Queues(pool, budget.sequences, self.counts)
        self.waiting, self.running = self.queues.waiting, self.queues.running
        self._budget = budget
        self._pacer = pacer
        # Of the step being planned.
        self._plan = StepPlan()
        self._works: list[Work] = []
        self.admitted: list[Sequence] = []
        self._token_budget = self._output_budget = 0
        self._allowance = 0.0  # the cost of prompt tokens that the pacer still allows
        self.prompt_cost = 0.0  # of the prompts' chunks, without each one's first token
        self.prompt_chunks = 0

    def add(self, sequence: Sequence) -> None:
        self.queues.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free what a sequence holds, however it ends."""
        self.queues.remove(sequence)

    def retract(self, sequence: Sequence, rejected: int) -> None:
        """Drop the rejected tokens at the end of a draft from the KV cache."""
        sequence.computed -= rejected
        sequence.cache_length -= rejected

    def schedule(self) -> tuple[StepPlan, list[Work]]:
        self._plan, self._works, self.admitted = StepPlan(), [], []
        self.prompt_cost = self.prompt_chunks = 0
        if first := self.queues.admit_first_in_rank():  # first, since it may pre-empt running sequences
            self._begin(first)
        # A step is kept short if someone gets a token at its end. Long prompts alone run faster in whole steps.
        allowance = self._pacer.allowance(len(self.running))
        is_awaited = any(one.tokens_left <= allowance and not one.paused for one in chain(self.running, self.waiting))
        self._allowance = allowance if is_awaited else math.inf
        # Each running sequence's first token is set aside, so that prompts cannot crowd out decoding.
        self._token_budget = self._budget.tokens - len(self.running)
        self._output_budget = self._budget.outputs - len(self.running)
        still_running = len(self.running)
        decoding: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in self.running:  # pre-emption may shorten this list from its end meanwhile
            known = len(sequence.tokens)
            if sequence.paused or known + sequence.in_flight >= sequence.max_length:
                continue
            is_plain = not (sequence.compression or sequence.draft or sequence.scores_prompt or sequence.layout)
            if (
                is_plain
                and sequence.prompt_length <= sequence.computed >= known - 1
                and sequence.computed < len(sequence.slots)
            ):
                decoding.append(sequence)
            elif sequence.computed >= known - 1:
                self._advance(sequence)
            elif self._reserve(sequence):
                prompts.append(sequence)
        self._share_among(prompts, admits=len(self.running) == still_running)

        decode_works = self._decode(decoding)
        self._works.sort(key=lambda work: len(work.tokens) > 1)
        for sequence, _, tokens, position, scored, sampled in self._works:
            assert sequence.table_row is not None
            slots = sequence.slots[position : position + len(tokens)]
            prompt, outputs = sequence.prompt_length, scored + sampled
            self._plan.add(sequence.table_row, tokens, position, slots, prompt, outputs, sequence.layout)
        works = decode_works + self._works
        if self.pool.windows:
            for sequence, _, tokens, position, _, _ in works:
                index = position - sequence.window_start
                self._plan.window_slots += sequence.window_slots[index : index + len(tokens)]
        return self._plan, works

    def _decode(self, sequences: list[Sequence]) -> list[Work]:
        """A fast path of `_advance`, for sequences that decode one token and already have its slot."""
        tokens = [one.tokens[one.computed] if one.computed < len(one.tokens) else LAST_SAMPLED for one in sequences]
        positions = [one.computed for one in sequences]
        self._plan.start_with_single_tokens(
            [one.table_row or 0 for one in sequences],
            tokens,
            positions,
            [one.slots[one.computed] for one in sequences],
            [one.prompt_length for one in sequences],
        )
        for one in sequences:
            one.computed = one.cache_length = one.computed + 1
            one.in_flight += 1
        fields = zip(sequences, positions, [[token] for token in tokens], positions, repeat(0), repeat(1))
        return list(map(tuple.__new__, repeat(Work), fields))  # twice as fast as calling `Work`

    def _share_among(self, prompts: list[Sequence], admits: bool) -> None:
        """Give out the rest of the budget. Waiting sequences start only if `admits`: none was just pre-empted."""
        first = prompts[0] if prompts else None
        kept_tokens, kept_allowance = 0, 0.0
        if first:
            kept_tokens = min(int(_FIRST_SHARE * self._token_budget), first.tokens_left - 1)
            kept_tokens = max(kept_tokens, _span_left(first) - 1)
            kept_allowance = min(_FIRST_SHARE * self._allowance, kept_tokens * self._pacer.cost(first.cache_length))
        self._token_budget -= kept_tokens
        self._allowance -= kept_allowance
        waiting = self.queues.candidates() if admits else []
        room = self.queues.unreserved_slots() if waiting else 0
        short = _SHORT_STEPS * (1 - _FIRST_SHARE) * self._pacer.allowance(len(self.running))
        has_rows_for_all = len(self.running) + len(waiting) <= self._budget.sequences

        def turn(one: Sequence) -> tuple[bool, int, int]:
            """A short prompt passes more urgent ones, unless it would take a table row that one of them needs."""
            may_pass = one.table_row is not None or has_rows_for_all or one.priority <= waiting[0].priority
            # Prompts of about the same length keep their order of arrival.
            return not (may_pass and one.tokens_left <= short), one.priority, one.tokens_left.bit_length()

        for sequence in sorted(prompts + waiting, key=turn):
            if sequence is first:
                self._token_budget += kept_tokens
                self._allowance += kept_allowance
            elif sequence.table_row is None:
                has_budget = min(self._token_budget, self._output_budget, self._allowance) >= 1
                if not (
                    has_budget
                    and self.queues.slots_needed(sequence) <= room
                    and self.queues.admit(sequence, prompts, [])
                ):
                    continue
                prompts.append(sequence)
                self._begin(sequence)
                self._allowance -= 1
                self._token_budget -= 1
                self._output_budget -= 1
                room -= self.queues.slots_needed(sequence)
            self._advance(sequence, is_first=sequence is first)

    def _begin(self, sequence: Sequence) -> None:
        assert sequence.table_row is not None
        self.admitted.append(sequence)
        self._plan.adapters[sequence.table_row] = sequence.adapter
        if sequence.shared:
            self._plan.prefixes.append(CachedPrefix(sequence.table_row, sequence.slots[:]))
        if sequence.window_slots:
            prefix = WindowPrefix(sequence.table_row, sequence.window_start, sequence.window_slots[:])
            self._plan.window_prefixes.append(prefix)

    def _reserve(self, sequence: Sequence) -> bool:
        """Get slots for the most that a prompt may compute in this step.

        Getting them can pre-empt other sequences, so it is done before any of those has tokens in the plan.
        """
        if not self._open_window(sequence):
            return False
        most = min(sequence.tokens_left, self._budget.tokens, self._window_room(sequence))
        return self.queues.grow(sequence, sequence.cache_length + int(most))

    def _window_room(self, sequence: Sequence) -> float:
        rate = sequence.compression
        return sequence.compressed + rate.window - sequence.cache_length if rate else math.inf

    def _open_window(self, sequence: Sequence) -> bool:
        """Compress its cache if that is due. False if it was pre-empted instead."""
        return self._window_room(sequence) > 0 or self._compress(sequence)

    def _advance(self, sequence: Sequence, is_first: bool = False) -> None:
        """Schedule its next token, and as many more of its prompt or of a draft as the budget allows."""
        if not self._open_window(sequence):
            return
        start, known = sequence.computed, len(sequence.tokens)
        cost = self._pacer.cost(sequence.cache_length)
        allowed = max(self._allowance / cost, 0)  # a span may have overdrawn it
        extra_tokens = int(min(self._token_budget, allowed, self._window_room(sequence) - 1))
        scores = sequence.scores_prompt and not (_span_left(sequence) or start < sequence.memory)
        if scores:
            extra_tokens = min(extra_tokens, self._output_budget)
        if sequence.layout and start < sequence.prompt_length:
            if is_first:  # the budget was kept for it, and it may take longer than the pacer likes
                extra_tokens = max(extra_tokens, _span_left(sequence) - 1)
            extra_tokens = _chunk_end(sequence, sequence.layout, start + 1 + extra_tokens) - start - 1
            if extra_tokens < 0:
                return
        tokens = sequence.tokens[start : start + 1 + extra_tokens] or [LAST_SAMPLED]
        sampled = int(start + len(tokens) >= known)
        draft, sequence.draft = sequence.draft, []
        if draft and start == known - 1:
            room = min(extra_tokens, self._output_budget, sequence.max_length - known - 1, self.pool.room - 1)
            tokens += draft[: max(room, 0)]
            sampled = len(tokens)
        if not self.queues.grow(sequence, sequence.cache_length + len(tokens)):
            return
        scored = len(tokens) - sampled if scores else 0
        self._works.append(Work(sequence, start, tokens, sequence.cache_length, scored, sampled))
        self._token_budget -= len(tokens) - 1
        self._allowance -= (len(tokens) - 1) * cost
        self.prompt_chunks += sequence.is_prefilling
        # Images' memory passes through no layer, so the pacer must not learn from it. An encoder's input does.
        if start < known - 1 and (start >= sequence.memory or _span_left(sequence)):
            self.prompt_cost += (len(tokens) - 1) * self._pacer.cost(sequence.cache_length + len(tokens) // 2)
        self._output_budget -= max(scored + sampled - 1, 0)
        sequence.computed += len(tokens)
        sequence.cache_length += len(tokens)
        if sampled:
            sequence.in_flight += 1
            sequence.scores_prompt = False
        # A prompt whose logprobs are wanted is always computed whole. If it also held a cached copy of itself from
        # before a pre-emption, it could run out of slots at the same place on every try.
        if start < sequence.prompt_length and not sequence.scores_prompt:
            self.pool.publish(sequence)

    def _compress(self, sequence: Sequence) -> bool:
        assert sequence.compression
        window, kept = sequence.compression
        if not self.queues.grow(sequence, sequence.cache_length + kept):
            return False
        assert sequence.table_row is not None
        slots = sequence.slots[sequence.cache_length : sequence.cache_length + kept]
        self._plan.compressions.append(Compression(sequence.table_row, sequence.compressed, window, slots))
        self.pool.drop(sequence, sequence.compressed, sequence.cache_length)
        sequence.cache_length = sequence.compressed = sequence.compressed + kept
        return True


def _span_left(sequence: Sequence) -> int:
    """How many tokens must be computed together next, if more than one."""
    span = sequence.layout.span_at(sequence.computed) if sequence.layout else None
    return span.stop - sequence.computed if span else 0


def _chunk_end(sequence: Sequence, layout: Layout, most: int) -> int:
    """A chunk holds whole spans. Those and the memory get no logprobs, so a chunk that is scored holds neither."""
    if sequence.scores_prompt:
        edges = (layout.memory, *(edge for span in layout.spans for edge in (span.start, span.stop)))
        most = min([most, *(edge for edge in edges if edge > sequence.computed)])
    return layout.last_cut(most)
