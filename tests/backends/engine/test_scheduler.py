"""The scheduler, the pool and the prefix cache under random operations, against a model of the KV cache."""

import random
from dataclasses import replace

import pytest

from tgi_backends.checkpoints.beacon import cache_entries, peak_entries
from tgi_backends.checkpoints.config import BeaconConfig, ModelConfig
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Budget, Scheduler
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.speculation import Drafter
from tgi_backends.models.plan import StepPlan

PLAIN = ModelConfig("llama", "", 8, 1, 1, 1, 8, 8, 3, 64, 1e-6, "float32", None)
BEACON = replace(PLAIN, beacon=BeaconConfig(8, (2, 4), 8, "step-expansion", True, frozenset()))


def nodes(node):
    for child in node.children.values():
        yield child
        yield from nodes(child)


def assert_every_slot_has_one_owner(scheduler):
    pool = scheduler.pool
    cached = [slot for node in nodes(pool.cache.root) for slot in node.slots]
    own = [slot for one in scheduler.running for slot in one.duplicates + one.slots[one.shared :]]
    assert pool.free + len(cached) + len(own) == pool.size
    assert len({*cached, *own, *pool._returned}) == len(cached) + len(own) + len(pool._returned)
    assert pool.cache.size == len(cached)
    assert pool.cache.idle_size == sum(len(node.slots) for node in nodes(pool.cache.root) if not node.users)


class Device:
    """Remembers the history that each slot was computed from, and checks that every row reads its own."""

    def __init__(self):
        self.table, self.contents = {}, {}

    def run(self, plan, works):
        assert StepPlan.decode(plan.encode()) == plan
        for row, slots in plan.prefixes:
            self.table.update({(row, position): slot for position, slot in enumerate(slots)})
        self.table.update(zip(zip(plan.owners, plan.positions, strict=True), plan.slots, strict=True))
        histories = [(work.sequence.cache_scope, *work.sequence.tokens[: work.start], *work.tokens) for work in works]
        for work, history in zip(works, histories, strict=True):
            for position in range(work.start, work.start + len(work.tokens)):
                self.contents[self.table[work.sequence.table_row, position]] = history[: position + 2]
        for work, history in zip(works, histories, strict=True):
            for position in range(len(history) - 1):
                assert self.contents[self.table[work.sequence.table_row, position]] == history[: position + 2]


@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_loses_no_slot_and_starves_nobody(seed):
    rng = random.Random(seed)
    config = BEACON if seed % 5 == 0 else PLAIN
    size, rows = rng.choice([40, 70, 2000]), rng.choice([1, 3, 8, 32])
    budget = Budget(rows, outputs=min(rows, 6), sequences=min(rows, 5), prompt_rows_beside_streams=rng.choice([2, 32]))
    scheduler = Scheduler(config, SlotPool(size, shares_prefixes=config is PLAIN), budget)
    device, live, finished = Device(), [], 0
    for step in range(5000):
        if step < 200 and rng.random() < 0.25:
            prompt = [0] * rng.randrange(12) + rng.choices(range(3), k=rng.randint(1, 12))
            sequence = Sequence(
                step, prompt, len(prompt), len(prompt) + rng.randint(1, 16), cache_scope=rng.random() < 0.2
            )
            sequence.ratio = rng.choice([2, 4]) if config is BEACON else 0
            sequence.scores_prompt = rng.random() < 0.2
            sequence.drafter = Drafter(3) if rng.random() < 0.5 else None
            scheduler.add(sequence)
            live.append(sequence)
        if live and step < 200 and rng.random() < 0.05:
            scheduler.remove(live.pop(rng.randrange(len(live))))
        for sequence in live:
            sequence.paused = step < 200 and rng.random() < 0.05

        plan, works = scheduler.schedule()
        assert len(plan.token_ids) <= budget.rows
        assert len(plan.output_rows) <= budget.outputs
        if config is PLAIN:
            device.run(plan, works)
        for sequence, start, tokens, position, _, sampled in works:
            assert position == cache_entries(config, start, sequence.ratio)
            assert sequence.entries <= peak_entries(config, sequence.fed, sequence.ratio)
            if sampled:
                accepted = rng.randrange(sampled)
                sequence.tokens += [*tokens[len(tokens) - sampled + 1 :][:accepted], rng.randrange(3)]
                sequence.unread -= 1
                scheduler.retract(sequence, sampled - 1 - accepted)
                assert len(sequence.tokens) <= sequence.longest
                if len(sequence.tokens) == sequence.longest:
                    scheduler.remove(sequence)
                    live.remove(sequence)
                    finished += 1
        assert_every_slot_has_one_owner(scheduler)
        if step > 200 and not live:
            break
    assert not live
    assert finished > 20
    assert scheduler.pool.available == size


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = SlotPool(12, shares_prefixes=True)

    def serve(tokens):
        sequence = Sequence(0, tokens, len(tokens), 99)
        pool.attach(sequence, len(tokens))
        hit = sequence.shared
        assert pool.grow(sequence, len(tokens))
        sequence.fed = len(tokens)
        pool.release(sequence)
        return hit

    first, second = [1] * 5, [2] * 5
    assert [serve(first), serve(second), serve(first), serve([3] * 4)] == [0, 0, 5, 0]
    assert [serve(first), serve(second)] == [5, 3]


def test_scoring_a_cached_prompt_that_fills_most_of_the_pool_ends():
    scheduler = Scheduler(PLAIN, SlotPool(100, shares_prefixes=True), Budget(8, 8, 4, 8))
    for scores_prompt in (False, True, True):
        sequence = Sequence(0, list(range(70)), 70, 71, scores_prompt=scores_prompt)
        scheduler.add(sequence)
        rows = sum(len(scheduler.schedule()[0].token_ids) for _ in range(100))
        assert (rows, sequence.unread) == (70, 1)
        scheduler.remove(sequence)
