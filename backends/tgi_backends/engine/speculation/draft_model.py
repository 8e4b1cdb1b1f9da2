"""Guessing with a small model that has the same tokenizer.

It has a KV cache and a prefix cache of its own, and reads a sequence's tokens only once a draft for it is wanted.
"""

import math
from collections.abc import Collection
from time import perf_counter

import numpy as np

from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.sampler import noise_keys
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.proposer import Draft, Proposer
from tgi_backends.models.plan import CachedPrefix, SamplingBatch, StepPlan
from tgi_backends.models.runner import Runner
from tgi_backends.models.sampling import kernel_settings

# The most tokens that a draft's first pass reads: the last guess, which no pass has read, and the token after it.
_FIRST_PASS = 2
_TIMED_TOKENS = 32  # a shorter pass says little about the time that a token takes


class DraftModel(Proposer):
    reads_states = False

    def __init__(self, runner: Runner, vocab_size: int, shares_prefixes: bool) -> None:
        """`vocab_size` is that of the model that checks the guesses, which may be padded less."""
        self._runner = runner
        self._capacity = runner.capacity
        self._vocab_size = vocab_size
        self._pool = SlotPool(self._capacity.slots, shares_prefixes)
        # A twin shares its sequence's tokens and table row, and has its own slots.
        self._twins: dict[Sequence, Sequence] = {}
        self._by_row: dict[int | None, Sequence] = {}  # whose twin last had the row
        self._token_seconds = min(self._time_a_token() for _ in range(2))

    def accepts(self, sequence: Sequence) -> bool:
        return not sequence.layout and len(sequence.tokens) + 1 < self._capacity.cache_length

    def backlog_seconds(self, sequence: Sequence) -> float:
        return max(self._twin(sequence).tokens_left - _FIRST_PASS, 0) * self._token_seconds

    def catch_up(self, sequences: list[Sequence]) -> Collection[Sequence]:
        """One pass at the most, so that a long prompt does not hold up the streams."""
        plan, behind = StepPlan(), set()
        for sequence in sorted(sequences, key=lambda one: self._twin(one).tokens_left):
            twin, room = self._twin(sequence), self._capacity.step_tokens - len(plan.token_ids)
            if room and twin.table_row is None:
                self._start(sequence, twin, plan)
            if room and twin.tokens_left > _FIRST_PASS:
                self._add(plan, twin, twin.tokens[twin.computed : -1][:room], outputs=0)
                self._pool.publish(twin)
            if twin.table_row is None or twin.tokens_left > _FIRST_PASS:
                behind.add(sequence)
        if plan.token_ids or plan.prefixes:
            seconds = self._run_and_wait(plan)
            if len(plan.token_ids) >= _TIMED_TOKENS:
                self._token_seconds += 0.3 * (seconds / len(plan.token_ids) - self._token_seconds)
        return behind

    def propose(self, drafts: list[Draft]) -> None:
        going = drafts[: self._capacity.step_tokens // _FIRST_PASS]
        while going:
            going = self._guess_once(going)
        for draft in drafts:  # its guesses stay in their slots, but count only once they are known to be right
            twin = self._twins[draft.sequence]
            twin.draft = draft.tokens[: max(twin.computed - len(twin.tokens), 0)]
            twin.computed = min(twin.computed, len(twin.tokens))

    def forget(self, sequence: Sequence) -> None:
        if twin := self._twins.pop(sequence, None):
            if self._by_row.get(twin.table_row) is sequence:
                del self._by_row[twin.table_row]
            self._pool.release(twin)

    def _twin(self, sequence: Sequence) -> Sequence:
        twin = self._twins.get(sequence)
        if twin is None or twin.table_row not in (None, sequence.table_row):  # it is new, or was pre-empted
            self.forget(sequence)
            twin = self._twins[sequence] = Sequence(sequence.id, sequence.tokens, sequence.prompt_length, 0)
            self._look_up(twin)
            self._pool.release(twin)
        if twin.draft and twin.computed < len(twin.tokens):
            # The last token is always read again, for its logits.
            for guess, token in zip(twin.draft, twin.tokens[twin.computed : -1], strict=False):
                if guess != token:
                    break
                twin.computed += 1
            twin.draft = []
        return twin

    def _look_up(self, twin: Sequence) -> None:
        self._pool.attach(twin, len(twin.tokens) - 1)
        twin.cached_tokens = twin.shared

    def _start(self, sequence: Sequence, twin: Sequence, plan: StepPlan) -> None:
        assert sequence.table_row is not None
        if preempted := self._by_row.get(sequence.table_row):
            self.forget(preempted)
        twin.table_row, self._by_row[sequence.table_row] = sequence.table_row, sequence
        self._look_up(twin)
        if twin.shared:
            plan.prefixes.append(CachedPrefix(sequence.table_row, twin.slots[:]))

    def _add(self, plan: StepPlan, twin: Sequence, tokens: list[int], outputs: int) -> bool:
        """False if the cache has no room for the tokens."""
        start, stop = twin.computed, twin.computed + len(tokens)
        if not tokens or stop > self._capacity.cache_length or not self._grow(twin, stop):
            return False
        assert twin.table_row is not None
        plan.add(twin.table_row, tokens, start, twin.slots[start:stop], twin.prompt_length, outputs)
        twin.computed = stop
        return True

    def _grow(self, twin: Sequence, length: int) -> bool:
        if self._pool.grow(twin, length):
            return True
        for preempted in [one for one in self._twins if one.table_row is None]:
            self.forget(preempted)
        return self._pool.grow(twin, length)

    def _guess_once(self, drafts: list[Draft]) -> list[Draft]:
        """Add a token to each. Gives those that want another."""
        plan, planned = StepPlan(), []
        # The kernels want the sequences with one token first.
        for draft in sorted(drafts, key=lambda one: self._twins[one.sequence].tokens_left > 1):
            twin = self._twins[draft.sequence]
            if self._add(plan, twin, draft.tokens[-1:] or twin.tokens[twin.computed :], outputs=1):
                planned.append(draft)
        if not planned:
            return []
        runner = self._runner
        plan.sampling = batch = _sampling(planned)
        runner.run(plan)
        if not batch.done:
            runner.sampler.run(batch)
        tokens, logprobs = runner.downloads.start(runner.sampler.results(len(planned))).wait()
        return [
            draft
            for draft, token, logprob in zip(planned, tokens, logprobs, strict=True)
            if 0 <= token < self._vocab_size and not math.isnan(logprob) and draft.add(token, math.exp(logprob))
        ]

    def _time_a_token(self) -> float:
        plan, capacity = StepPlan(), self._capacity
        count = min(_TIMED_TOKENS, capacity.step_tokens, capacity.cache_length)
        plan.add(capacity.sequences, [0] * count, 0, [capacity.slots] * count, count, 0)  # the spare row and slot
        return self._run_and_wait(plan) / count

    def _run_and_wait(self, plan: StepPlan) -> float:
        started = perf_counter()
        self._runner.run(plan)
        self._runner.downloads.start([]).wait()
        return perf_counter() - started


def _sampling(drafts: list[Draft]) -> SamplingBatch:
    """With the noise that the checking model will get, so that the two draw alike wherever they nearly agree."""
    batch = SamplingBatch(len(drafts))
    if any(draft.generation.samples for draft in drafts):
        batch.settings = np.array([kernel_settings(draft.generation.params) for draft in drafts], np.float32)
        seeds = np.array([draft.generation.seed for draft in drafts], np.uint64)
        batch.noise_keys = noise_keys(seeds, [len(draft.sequence.tokens) + len(draft.tokens) for draft in drafts])
    return batch
