"""Decides after each step which sequences get a draft, and how long it is.

A guess is made, and then checked, only if the tokens that it is expected to gain exceed what its time would yield.
"""

from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import TypeVar

from tgi_backends.engine.generation import Generation
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Work
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.acceptance import Acceptance
from tgi_backends.engine.speculation.costs import CostModel, Costs
from tgi_backends.engine.speculation.proposer import Draft, Proposer

# While drafts do not pay, so much of the time goes to looking whether they would, and as much again to probes: guesses
# that are made only to learn how good they are.
_SPARE_SHARE = 0.007
_MARGIN = 2  # catching up is paid for at once, and its gain is only an estimate
_USUAL_OUTPUT = 128  # tokens, until requests have ended

AnyDraft = TypeVar("AnyDraft", bound=Draft)
_Candidate = tuple[Generation, int, int]  # the arguments of a `Draft`


class _PricedDraft(Draft):
    """Ends where the next guess is not worth making."""

    def __init__(self, generation: Generation, most: int, row: int, speculator: "Speculator", costs: Costs) -> None:
        super().__init__(generation, most, row)
        self.start = len(self.sequence.tokens)
        self.confidences: list[float] = []
        self.worth_checking = 0  # how many of its tokens
        self._reached = 1.0  # the chance that all its tokens hold
        self._acceptance, self._own_odds = speculator.acceptance, speculator.own_odds.get(self.sequence, 1.0)
        self._check, self._guess = costs.check * costs.speedup, costs.guess * costs.speedup

    def add(self, token: int, confidence: float | None = None) -> bool:
        samples, depth = self.generation.samples, len(self.tokens)
        has_room = super().add(token)
        if len(self.tokens) == depth:  # its grammar forbids the token
            return False
        self.confidences.append(confidence := 0.5 if confidence is None else confidence)
        self._reached *= self._acceptance.at(samples, depth).of(confidence, self._own_odds)
        self.worth_checking += self._reached > self._check
        gain = self._acceptance.at(samples, depth + 1).expected_gain(self._reached, self._check, self._own_odds)
        return has_room and gain > self._guess


class Speculator:
    def __init__(self, proposer: Proposer, most_tokens: int, device: str, adapts: bool = True) -> None:
        """Unless it `adapts`, every sequence gets the longest draft."""
        self.acceptance = Acceptance()
        self.own_odds: dict[Sequence, float] = {}
        self._proposer = proposer
        self._most = most_tokens
        self._adapts = adapts
        self._costs = CostModel(device)
        self._drafts: dict[Sequence, _PricedDraft] = {}  # whose outcome is not known yet
        self._usual_output = float(_USUAL_OUTPUT)
        self._pays = True  # whether drafting was expected to, at the last look
        # Seconds saved up, or if negative owed.
        self._for_looks = self._for_probes = 0.0
        self._look_seconds = 0.0  # that the last look took, without the proposer's

    @property
    def wants_tokens(self) -> bool:
        """Whether the next step should wait for the last one's tokens, which drafts are made from."""
        return self._pays or self._for_looks > 0

    def after_step(
        self,
        works: list[Work],
        generations: Mapping[Hashable, Generation],
        pool: SlotPool,
        seconds: float,
        stall: float = 0.0,
    ) -> None:
        """Set `Sequence.draft` for the next step, unless it is set already.

        The step took `seconds`. The device idles for `stall` whenever a step waits for tokens instead of overlapping.
        """
        self._proposer.observe(works)
        if not (load := sum(work.sampled > 0 for work in works)):
            return
        if not self._adapts:
            self._propose([Draft(*each) for each in self._candidates(works, generations)], pool)
            return
        has_prompts = any(len(work.tokens) > work.sampled for work in works)
        self._learn(works, load, None if has_prompts else seconds)
        if has_prompts:  # a token that is gained now saves its share of a step that all of them will be in
            load = max(load, len(generations))
        costs, started = self._costs.at(load), perf_counter()
        self._for_looks = min(self._for_looks, 0) + _SPARE_SHARE * seconds
        self._for_probes += _SPARE_SHARE * seconds
        if costs.step_seconds and self.wants_tokens and (candidates := self._candidates(works, generations)):
            proposing = self._draft(candidates, pool, costs, costs.step_seconds / load, stall + self._look_seconds)
            self._look_seconds = min(perf_counter() - started - proposing, 2 * self._look_seconds + 1e-4)
            self._for_looks -= 0 if self._pays else stall + self._look_seconds

    def forget(self, sequence: Sequence) -> None:
        self._usual_output += 0.2 * (len(sequence.tokens) - sequence.prompt_length - self._usual_output)
        self.own_odds.pop(sequence, None)
        self._drafts.pop(sequence, None)
        self._proposer.forget(sequence)

    def _learn(self, works: list[Work], load: int, seconds: float | None) -> None:
        checked = sum(work.sampled for work in works) - load
        if seconds is None:
            self._costs.interrupt()
        else:
            self._costs.learn(load, checked, seconds)
        gained = guessed = 0
        for sequence, draft in self._drafts.items():
            outcome, own_odds = sequence.tokens[draft.start :], self.own_odds.get(sequence, 1.0)
            gained, guessed = gained + max(len(outcome) - 1, 0), guessed + len(draft.tokens)
            # The step's last token also judges a guess that it did not check.
            for depth, (token, guess) in enumerate(zip(outcome, draft.tokens, strict=False)):
                chances = self.acceptance.at(draft.generation.samples, depth)
                own_odds = self.own_odds[sequence] = chances.learn(draft.confidences[depth], own_odds, token == guess)
                if token != guess:
                    break
        self._costs.at(load).learn_yield(1 + gained / load, checked / load, guessed / load)
        self._drafts = {}

    def _candidates(self, works: list[Work], generations: Mapping[Hashable, Generation]) -> list[_Candidate]:
        candidates, end = [], 0
        for sequence, start, tokens, _, scored, sampled in works:
            end += scored + sampled
            generation = generations.get(sequence.id)
            if not sampled or generation is None or generation.sequence is not sequence:
                continue
            most = min(self._most, sequence.max_length - len(sequence.tokens) - 1)
            if most > 0 and not (sequence.draft or sequence.in_flight) and self._proposer.accepts(sequence):
                rejected = start + len(tokens) - sequence.computed
                candidates.append((generation, most, end - 1 - rejected))
        return candidates

    def _draft(self, candidates: list[_Candidate], pool: SlotPool, costs: Costs, unit: float, overhead: float) -> float:
        """`unit` is the seconds that `costs` count in. Returns the seconds that the proposer took."""
        paying, others, total_gain, probe_seconds = [], [], 0.0, 0.0
        for candidate in candidates:
            generation, sequence = candidate[0], candidate[0].sequence
            chances = self.acceptance.at(generation.samples, 0)
            gain = chances.expected_gain(1, costs.check, self.own_odds.get(sequence, 1.0)) - costs.guess
            backlog = self._proposer.backlog_seconds(sequence)
            if gain > 0 and gain / (1 + gain) * unit * self._tokens_to_come(sequence) > _MARGIN * backlog:
                paying.append(candidate)
                total_gain += gain
            else:
                others.append(candidate)
                probe_seconds += backlog + costs.guess * unit
        self._pays = total_gain * unit > overhead
        # All are probed or none, since a pass for a few would overstate the cost of a guess.
        probes = others if probe_seconds <= self._for_probes else []
        self._for_probes = min(self._for_probes, probe_seconds)
        wanted, started = [_PricedDraft(*each, self, costs) for each in paying + probes], perf_counter()
        drafts, seconds = self._propose(wanted, pool)
        proposing = perf_counter() - started
        self._for_probes -= proposing * len(probes) / (len(wanted) or 1)
        for draft in drafts:
            draft.sequence.draft = draft.tokens[: draft.worth_checking]
            self._drafts[draft.sequence] = draft
            for depth, confidence in enumerate(draft.confidences or (None,)):
                self.acceptance.at(draft.generation.samples, depth).count(confidence)
        if drafts:
            costs.learn_guesses(sum(len(draft.tokens) or 1 for draft in drafts), seconds / unit)
        return proposing

    def _propose(self, drafts: list[AnyDraft], pool: SlotPool) -> tuple[list[AnyDraft], float]:
        """Gives those that the proposer was asked for, and the seconds that it took once it had caught up."""
        behind = self._proposer.catch_up([draft.sequence for draft in drafts]) if drafts else ()
        drafts = [
            draft
            for draft in drafts
            if draft.sequence not in behind and pool.grow(draft.sequence, draft.sequence.cache_length + 1 + draft.most)
        ]
        started = perf_counter()
        if drafts:
            self._proposer.propose([*drafts])
        for draft in drafts:
            draft.sequence.draft = draft.tokens
        return drafts, perf_counter() - started

    def _tokens_to_come(self, sequence: Sequence) -> float:
        """An answer that has outlasted the usual ones is taken to be half done."""
        done = len(sequence.tokens) - sequence.prompt_length
        return min(max(self._usual_output - done, done), sequence.max_length - len(sequence.tokens))
