"""Who waits for whom, counted in steps."""

from itertools import count

import pytest

from tests.support.specs import LLAMA_8B
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.scheduler import Budget, Scheduler
from tgi_backends.engine.sequence import Sequence
from tgi_backends.engine.waiting import PATIENCE

PACED_ROWS = 48


class Server:
    def __init__(self, slots=100_000, sequences=64):
        budget = Budget(512, 256, sequences)
        self.scheduler = Scheduler(SlotPool(slots, True), budget, Pacer(LLAMA_8B, 1, [PACED_ROWS]))
        self.rows = []  # of each step
        self._keys = count(1)

    def add(self, prompt, new_tokens=1, prefix=(), **options):
        tokens = [*prefix, *[key := next(self._keys)] * prompt]
        self.scheduler.add(sequence := Sequence(key, tokens, len(tokens), len(tokens) + new_tokens, **options))
        return sequence

    def step(self):
        plan, works = self.scheduler.schedule()
        self.rows.append(len(plan.token_ids))
        for sequence, *_, sampled in works:
            sequence.tokens += [0] * sampled
            sequence.in_flight = 0
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)

    def steps_to_first_token(self, sequence, each_step=lambda: None):
        for steps in range(1, 5000):
            each_step()
            self.step()
            if has_begun(sequence):
                return steps
        raise AssertionError("it starves")


def has_begun(sequence):
    return len(sequence.tokens) > sequence.prompt_length


@pytest.mark.parametrize(("short", "steps"), [(2, 1), (30, 1), (90, 3)])
@pytest.mark.parametrize(("long_prompts", "priority"), [(1, 0), (100, 0), (1, -1), (10, -1)])
def test_a_short_prompt_passes_long_ones(long_prompts, priority, short, steps):
    server = Server()
    server.add(1, 1000)
    for _ in range(long_prompts):
        server.add(3000, priority=priority)
    server.step()
    assert server.steps_to_first_token(server.add(short)) <= steps


def test_the_step_that_a_short_prompt_waits_for_is_short():
    server = Server()
    server.add(3000)
    server.step()
    assert server.steps_to_first_token(server.add(2)) == 1
    assert server.rows[0] == 512
    assert server.rows[1] <= PACED_ROWS + 1


def test_a_short_turn_of_a_long_cached_conversation_is_short():
    server = Server()
    server.steps_to_first_token(earlier := server.add(4000))
    server.add(3000)
    server.step()
    assert server.steps_to_first_token(server.add(10, prefix=earlier.tokens)) == 1


def test_a_long_prompt_keeps_its_share_among_ever_more_short_ones():
    server = Server()
    steps = server.steps_to_first_token(server.add(1200), lambda: server.add(40))
    assert steps <= 1200 / (PACED_ROWS / 4) * 1.1


def test_equal_prompts_end_in_order_and_none_waits_for_a_later_one():
    server = Server()
    server.add(1, 1000)
    prompts = [server.add(300) for _ in range(10)]
    steps = [server.steps_to_first_token(one) for one in prompts]
    assert max(steps) <= 300 // PACED_ROWS + 2


def test_what_fits_passes_a_prompt_that_waits_for_room():
    server = Server(slots=1000)
    server.steps_to_first_token(server.add(200, 700))
    large = server.add(900)
    for _ in range(2 * PATIENCE):
        assert server.steps_to_first_token(server.add(5)) == 1
    assert not has_begun(large)


def test_a_large_prompt_starts_though_later_ones_keep_the_pool_too_full():
    server = Server(slots=1000)
    server.steps_to_first_token(server.add(200, 20))
    steps = server.steps_to_first_token(server.add(900), lambda: server.add(10, 30))
    assert steps <= PATIENCE + 900 / (PACED_ROWS / 4)
    assert server.scheduler.counts.preemptions


def test_a_short_prompt_leaves_the_last_place_to_a_more_urgent_one():
    server = Server(sequences=2)
    urgent = [server.add(200, priority=-1) for _ in range(2)]
    short = server.add(5, 100)
    server.step()
    assert list(server.scheduler.waiting) == [urgent[1], short]


def test_priority_orders_admission():
    server = Server(sequences=1)
    waiting = {priority: server.add(5, priority=priority) for priority in (3, 0, -2, 1)}
    for priority in sorted(waiting):
        assert server.steps_to_first_token(waiting[priority]) == 1


@pytest.mark.parametrize("limit", [{"slots": 250}, {"sequences": 2}], ids=str)
def test_an_urgent_request_displaces_the_least_urgent_and_an_equal_one_nobody(limit):
    server = Server(**limit)
    least, kept = server.add(100, 40, priority=2), server.add(100, 40, priority=1)
    server.steps_to_first_token(least)
    server.add(60, priority=2)
    server.step()
    assert server.scheduler.running == [kept, least]
    assert server.steps_to_first_token(server.add(40, 5, priority=0)) == 1
    assert kept in server.scheduler.running
    assert server.scheduler.counts.preemptions == 1


def test_when_slots_run_out_the_least_urgent_gives_way_though_it_is_older():
    server = Server(slots=100)
    older, urgent = server.add(20, 70, priority=1), server.add(20, 70)
    while not server.scheduler.counts.preemptions:
        server.step()
    assert (server.scheduler.running, list(server.scheduler.waiting)) == ([urgent], [older])


def test_priorities_starve_nobody_and_still_count_in_a_long_queue():
    server = Server(sequences=1)
    idle = [server.add(5, priority=9) for _ in range(200)]
    assert server.steps_to_first_token(idle[2], lambda: server.add(5)) == 3 * (PATIENCE + 1)
    assert sum(map(has_begun, idle)) == 3


@pytest.mark.parametrize("beside_a_stream", [False, True])
@pytest.mark.parametrize("scores", [False, True])
def test_prompts_that_arrive_together_compute_their_common_prefix_once(beside_a_stream, scores):
    server = Server()
    if beside_a_stream:
        server.steps_to_first_token(server.add(1, 1000))
        server.rows.clear()
    prefix = [-1] * 1000
    group = [server.add(30 - index, prefix=prefix, scores_prompt=scores and not index) for index in range(8)]
    while not all(map(has_begun, group)):
        server.step()
    assert sum(server.rows) - beside_a_stream * len(server.rows) == 1000 + sum(range(23, 31))
