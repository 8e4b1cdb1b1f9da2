"""Decides after each step which sequences get a draft, and how long it may be."""

from collections.abc import Hashable, Mapping

from tgi_backends.engine.generation import Generation
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Work
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.proposer import Draft, Proposer


class Speculator:
    def __init__(self, proposer: Proposer, most_tokens: int) -> None:
        self._proposer = proposer
        self._most = most_tokens
        self._lengths: dict[Sequence, int] = {}

    def after_step(self, works: list[Work], generations: Mapping[Hashable, Generation], pool: SlotPool) -> None:
        """Set `Sequence.draft` for the next step, unless it is set already."""
        self._proposer.observe(works)
        drafts, end = [], 0
        for sequence, start, tokens, _, scored, sampled in works:
            end += scored + sampled
            generation = generations.get(sequence.id)
            if not sampled or generation is None or generation.sequence is not sequence:
                continue
            if sequence.draft or not self._proposer.accepts(sequence):
                continue
            rejected = start + len(tokens) - sequence.computed
            if sampled > 1:
                self._lengths[sequence] = sampled - 1 - rejected + 1 if rejected else 2 * (sampled - 1)
            most = min(self._lengths.get(sequence, 2), self._most, sequence.max_length - len(sequence.tokens) - 1)
            if most > 0 and pool.grow(sequence, sequence.cache_length + 1 + most):
                drafts.append(Draft(generation, most, end - 1 - rejected))
        if drafts:
            self._proposer.propose(drafts)
        for draft in drafts:
            draft.sequence.draft = draft.tokens

    def forget(self, sequence: Sequence) -> None:
        self._lengths.pop(sequence, None)
        self._proposer.forget(sequence)
