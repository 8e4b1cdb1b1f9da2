"""Steps beside streams are sized by time, and a grammar leaves overlap on. Time is a model here, not the clock."""

import pytest

from tests.support.engines import generate, ids, request, running_engine
from tests.support.fixtures import cases
from tests.support.specs import LLAMA_8B
from tgi_backends.engine.pacing import Pacer
from tgi_backends.engine.pool import SlotPool
from tgi_backends.engine.sampler import SampledTokens
from tgi_backends.engine.scheduler import Budget, Scheduler
from tgi_backends.engine.sequence import Sequence
from tgi_backends.models.runner import Runner
from tgi_backends.options.sampling import Grammar

BUCKETS = [*range(128, 2049, 128), *range(2560, 8193, 512)]


def serve(prompts, streams, seconds_per_token):
    """Each step's time and tokens, on a GPU that takes 6 ms, and per padded token more the deeper it lies."""
    pacer = Pacer(LLAMA_8B, 0.04, BUCKETS)
    scheduler = Scheduler(SlotPool(1 << 18, True), Budget(8192, 512, 512), pacer)
    for key in range(streams):
        scheduler.add(Sequence(key, [key], 1, 10_000))
    scheduler.schedule()
    steps = []
    for prompt in prompts:
        scheduler.add(sequence := Sequence(-1, [-1] * prompt, prompt, prompt + 1))
        while sequence.computed < prompt:
            for one in scheduler.running:
                one.tokens += [0] * one.in_flight
                one.in_flight = 0
            plan, works = scheduler.schedule()
            padded = next(size for size in BUCKETS if size >= len(plan.token_ids))
            seconds = 0.006 + seconds_per_token * (padded + sum(plan.positions) / 20_000)
            if scheduler.prompt_cost:
                pacer.learn(len(works) + scheduler.prompt_cost, seconds)
            steps.append((seconds, len(plan.token_ids)))
        scheduler.remove(sequence)
    return steps


@pytest.mark.parametrize("seconds_per_token", [12e-6, 25e-6, 90e-6])
def test_a_long_prompt_holds_streams_up_for_50_ms_at_most_and_uses_most_of_that(seconds_per_token):
    times = [seconds for seconds, _ in serve([40_000], 30, seconds_per_token)]
    assert max(times) <= 0.05
    assert sum(times) / len(times) > 0.025


def test_a_prompt_that_continues_a_long_cached_one_is_no_exception():
    assert max(seconds for seconds, _ in serve([60_000, 70_000], 30, 25e-6)) <= 0.05


def test_with_no_stream_a_prompt_takes_whole_steps():
    assert [tokens for _, tokens in serve([20_000], 0, 25e-6)] == [8192, 8192, 3616]


def test_a_prompt_advances_however_slow_steps_are():
    assert min(tokens for _, tokens in serve([1000], 30, 1.0)[:-1]) >= 128


@pytest.mark.parametrize("options", [{"grammar": Grammar("regex", "[a-z]{200}")}, {"watermark": True}], ids=str)
def test_a_step_is_queued_before_the_last_is_read_whatever_a_request_needs(monkeypatch, options):
    case, events = cases("llama3-tied")[0], []
    plain, special = request(case["input_ids"], 8), request(case["input_ids"], 6, **options)
    with running_engine("llama3-tied") as engine:
        (alone,) = generate(engine, special)

    def note(owner, method, event):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *arguments: events.append(event) or real(*arguments))

    with running_engine("llama3-tied", overlap=True) as engine:
        note(Runner, "run", "q")
        note(SampledTokens, "__iter__", "r")
        assert ids(*generate(engine, special)) == ids(alone)
        assert "".join(events) == "q" + "qr" * 5 + "r"
        outputs = generate(engine, special, plain)
    assert [ids(output) for output in outputs] == [ids(alone), case["generated_ids"][:8]]
