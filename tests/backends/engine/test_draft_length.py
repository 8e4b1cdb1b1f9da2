"""How long drafts are, on a simulated machine whose clock counts what each step and each guess would take."""

import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Work
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation import speculator
from tgi_backends.engine.speculation.ngrams import NgramProposer
from tgi_backends.engine.speculation.proposer import Draft, Proposer


@dataclass
class Machine(Proposer):
    """A step reads the weights in 1 second, beside `row` for each token. The right token is always 1."""

    row: float = 0.1
    draft_size: float = 0.1  # of the proposer's passes, beside the model's
    confidence: tuple[float, float] = (0.4, 1)
    honesty: float = 1  # the chance that a guess is right, over its confidence
    prompt: int = 50
    new_tokens: int = 100

    def __post_init__(self):
        self.now, self.read, self.random = 0.0, {}, random.Random(0)

    def seconds(self, rows):
        return (1 + (self.row * rows) ** 2) ** 0.5

    def backlog_seconds(self, sequence):
        return max(len(sequence.tokens) - self.read.get(sequence, 0) - 2, 0) * self.row * self.draft_size

    def catch_up(self, sequences):
        self.now += sum(map(self.backlog_seconds, sequences))
        return ()

    def propose(self, drafts):
        going = drafts
        while going:
            self.now += self.draft_size * self.seconds(len(going))
            sure = [self.random.uniform(*self.confidence) for _ in going]
            tokens = [int(self.random.random() < self.honesty * each) for each in sure]
            going = [draft for draft, *guess in zip(going, tokens, sure, strict=True) if draft.add(*guess)]
        self.read |= {draft.sequence: len(draft.sequence.tokens) + len(draft.tokens) for draft in drafts}

    def serve(self, policy, clients, requests):
        """The seconds until the last request has begun, if each client sends one when its last has ended."""
        pool, running, started = SlotPool(1 << 40, False), {}, self.now
        lengths, noise = random.Random(1), random.Random(2)
        while requests:
            while requests and len(running) < clients:
                length = self.prompt + lengths.randint(self.new_tokens // 2, 3 * self.new_tokens // 2)
                sequence = Sequence(requests := requests - 1, [1] * self.prompt, self.prompt, length)
                running[sequence.id] = SimpleNamespace(sequence=sequence, samples=False, constraint=None)
            works = []
            for sequence in [generation.sequence for generation in running.values()]:
                draft, sequence.draft, start = sequence.draft, [], sequence.computed
                works.append(Work(sequence, start, sequence.tokens[start:] + draft, start, 0, 1 + len(draft)))
                sequence.tokens += [1] * ([*draft, 0].index(0) + 1)
                sequence.computed = len(sequence.tokens) - 1
                if len(sequence.tokens) >= sequence.max_length:
                    del running[sequence.id]
                    if policy:
                        policy.forget(sequence)
            self.now += (seconds := self.seconds(sum(len(work.tokens) for work in works)) * noise.uniform(0.95, 1.05))
            if policy:
                policy.after_step(works, running, pool, seconds)
        return self.now - started


@pytest.fixture
def speedups(monkeypatch):
    def run(machine, *phases, fixed=0):
        """Each phase is a number of clients, and perhaps changes to the machine."""
        monkeypatch.setattr(speculator, "perf_counter", lambda: machine.now)
        policy, results = speculator.Speculator(machine, fixed or 8, "cpu", adapts=not fixed), []
        for clients, changes in phases:
            vars(machine).update(changes)
            work = clients, 4 * clients + 1200 // machine.new_tokens
            results.append(replace(machine).serve(None, *work) / machine.serve(policy, *work))
        return results

    return run


@pytest.mark.parametrize("clients", [1, 4, 16, 32])
@pytest.mark.parametrize(
    "machine",
    [
        Machine(honesty=0),
        Machine(honesty=0, draft_size=0.001),
        Machine(row=0.5),
        Machine(draft_size=0.8),
        Machine(prompt=2000, new_tokens=8),
        Machine(),
    ],
    ids=["wrong", "wrong n-grams", "slow arithmetic", "large draft", "long prompts", "usual"],
)
def test_drafts_never_cost_more_than_3_percent(speedups, machine, clients):
    assert speedups(replace(machine), (clients, {}))[0] > 0.97


@pytest.mark.parametrize("clients", [1, 4])
@pytest.mark.parametrize("machine", [Machine(), Machine(confidence=(0.95, 1), draft_size=0.001)], ids=["model", "copy"])
def test_it_is_as_good_as_the_best_fixed_length(speedups, machine, clients):
    best = max(speedups(replace(machine), (clients, {}), fixed=length)[0] for length in (1, 2, 3, 5, 8))
    assert speedups(replace(machine), (clients, {}))[0] > 0.95 * best > 1.1


def test_it_drafts_again_after_a_crowd_and_after_wrong_guesses(speedups):
    first, _, second, _, third = speedups(
        Machine(), (1, {}), (32, {}), (1, {}), (1, {"honesty": 0}), (1, {"honesty": 1})
    )
    assert min(second, third) > 0.85 * first > 1.4


def test_ngrams_stay_with_a_copy_and_go_round_a_loop():
    proposer, passage = NgramProposer(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 5, 6, 0]

    def guess(sequence):
        proposer.propose([draft := Draft(SimpleNamespace(sequence=sequence, constraint=None), 3, 0)])
        return draft.tokens

    copying = Sequence(0, [*passage, 1, 2, 3], 1, 99)
    assert guess(copying) == [4, 5, 6]
    copying.tokens += [4, 5, 6]
    assert guess(copying) == [7, 8, 9]
    assert guess(Sequence(1, [1, 2, 1, 2, 1], 1, 99)) == [2, 1, 2]
    assert guess(Sequence(2, [1, 2, 3, 2, 3], 1, 99)) == []
