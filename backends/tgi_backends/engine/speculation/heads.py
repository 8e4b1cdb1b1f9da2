"""Drafts from a speculator: Medusa's heads, an MLP speculator's or EAGLE-3's."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import lru_cache, partial

import torch

from tgi_backends.engine.scheduler import Work
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation.proposer import Draft, Proposer
from tgi_backends.layers.speculators import DraftHeads, EagleNetwork
from tgi_backends.models.plan import SamplingBatch, StepPlan
from tgi_backends.models.runner import Pass, Runner
from tgi_backends.models.sampling import DeviceSampler

_CAPTURES_KEPT = 256


class _RoundProposer(Proposer):
    """Each round adds the likeliest token to the drafts that want another."""

    def __init__(self, runner: Runner, sampler: DeviceSampler, token_ids: range | tuple[int, ...]) -> None:
        self._runner, self._sampler, self._token_ids = runner, sampler, token_ids

    @abstractmethod
    def _guess(self, drafts: list[Draft], depth: int, places: list[int]) -> None:
        """Fill the sampler's logits. Each draft has `depth` tokens, and had that place in the last round."""

    def propose(self, drafts: list[Draft]) -> None:
        depth, places = 0, list(range(len(drafts)))
        while drafts:
            self._guess(drafts, depth, places)
            self._sampler.run(SamplingBatch(len(drafts)))
            picks, logprobs = self._runner.downloads.start(self._sampler.results(len(drafts))).wait()
            places = [
                place
                for place, (draft, pick, logprob) in enumerate(zip(drafts, picks, logprobs, strict=True))
                if math.isfinite(logprob) and draft.add(self._token_ids[pick], math.exp(logprob))
            ]
            drafts, depth = [drafts[place] for place in places], depth + 1


class HeadsProposer(_RoundProposer):
    def __init__(self, heads: DraftHeads, runner: Runner) -> None:
        self._ops, self._heads = runner.decoder.ops, heads
        sampler = DeviceSampler(self._ops, runner.uploads, heads.logits, runner.last_tokens)
        super().__init__(runner, sampler, range(heads.logits.shape[1]))
        self._rows, self._tokens = (heads.logits.new_zeros(len(heads.logits), dtype=torch.int32) for _ in range(2))
        self._pass = lru_cache(_CAPTURES_KEPT)(self._make_pass)

    def _guess(self, drafts: list[Draft], depth: int, places: list[int]) -> None:
        rows = places if depth and self._heads.is_recurrent else [draft.output_row for draft in drafts]
        self._runner.uploads.copy(rows, self._rows)
        self._runner.uploads.copy(_last_tokens(drafts), self._tokens)
        self._pass(depth, len(drafts))()

    def _make_pass(self, head: int, count: int) -> Pass:
        guess = partial(self._heads.guess, head, self._rows[:count], self._tokens[:count])
        return self._ops.capture(guess) if self._ops.captures_any_shape else guess


class EagleProposer(_RoundProposer):
    """Its cache has the model's slots, so it follows the prefix cache and pre-emption with no work of its own.

    The last entry of a cached prefix was made with another request's next token. That can only spoil a guess.
    """

    def __init__(self, network: EagleNetwork, model: Runner, kv_format: str | None) -> None:
        capacity = replace(model.capacity, window_slots=0)
        runner = Runner(network, capacity, kv_format, None, slot_table=model.slot_table)
        super().__init__(runner, runner.sampler, tuple(network.token_ids))
        self._network, self._model = network, model
        self._offsets: dict[Sequence, int] = {}  # from a token's index to its row in the last step

    def observe(self, works: list[Work]) -> None:
        following: list[int] = []
        self._offsets.clear()
        for sequence, start, tokens, *_ in works:
            self._offsets[sequence] = len(following) - start
            known = sequence.tokens[start + 1 : start + 1 + len(tokens)]
            following += known + [0] * (len(tokens) - len(known))  # nothing follows a rejected guess
        self._runner.run(self._model.last_plan.same_rows(following))

    def _guess(self, drafts: list[Draft], depth: int, places: list[int]) -> None:
        plan = StepPlan()
        for draft, token in zip(drafts, _last_tokens(drafts), strict=True):
            sequence, position = draft.sequence, draft.sequence.computed - 1 + depth
            assert sequence.table_row is not None
            plan.add(sequence.table_row, [token], position, [sequence.slots[position]], sequence.prompt_length, 1)
        rows = places if depth else [self._offsets[one.sequence] + one.sequence.computed - 1 for one in drafts]
        self._runner.uploads.copy(rows, self._network.rows)
        self._runner.run(plan)


def _last_tokens(drafts: list[Draft]) -> list[int]:
    return [(draft.tokens or draft.sequence.tokens)[-1] for draft in drafts]
