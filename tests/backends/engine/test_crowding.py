"""Requests with every mix of options, in a pool far too small for them, give what they give with room to spare."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support.engines import collect, generate, ids, request, running_engine
from tests.support.fixtures import FIXTURES, TOLERANCE
from tests.support.server import free_port
from tgi_backends.options.sampling import Grammar

SLOTS = 100
OPTIONS = {
    "repetition_penalty": 1.4,
    "frequency_penalty": 1.0,
    "count_penalty": 0.7,
    "do_sample": True,
    "top_p": 0.8,
    "watermark": True,
    "prompt_logprobs": True,
    "min_new_tokens": 4,
    "grammar": Grammar("regex", "[a-z ]{9,40}"),
    "stop": ("e t",),
}


def random_request(rng):
    prompt = [*range(5, rng.choice([5, 15, 65])), *rng.choices(range(3, 9), k=rng.randint(1, 10))]
    options = {key: value for key, value in OPTIONS.items() if rng.random() < 0.2}
    return request(prompt, rng.randint(3, 30), ignore_eos=False, seed=rng.randrange(99), **options)


def all_logprobs(output):
    return [token.logprob for token in (output.prompt_tokens or [])[1:] + output.tokens]


def assert_crowding_changes_nothing(name, **setting):
    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(30)]
    with running_engine(name, prefix_caching=False) as engine:
        expected = generate(engine, *requests)
    with running_engine(name, max_total_token_num=SLOTS, **setting) as engine:
        for one in requests:
            engine.add(replace(one, id=-1 - one.id))
            engine.add(one)
        for one, alone in zip(requests, expected, strict=True):
            engine.cancel(-1 - one.id)  # by now it may be waiting, running or done
            (output,) = collect(engine, [one])
            assert (ids(output), output.finish) == (ids(alone), alone.finish)
            assert output.finish.reason != "error"
            assert all_logprobs(output) == pytest.approx(all_logprobs(alone), abs=TOLERANCE)


@pytest.mark.parametrize("setting", [{"overlap": True}, {"speculate": 4}], ids=str)
@pytest.mark.parametrize("name", ["llama3-tied", "beacon-llama"])
def test_on_one_shard(name, setting):
    assert_crowding_changes_nothing(name, max_step_tokens=16, **setting)


def test_on_two_shards_that_run_ahead_of_the_host():
    """The default on GPUs, where each sampled token reaches the other ranks without passing through the host."""
    shared = {"world_size": 2, "master_port": free_port(), "overlap": True}
    worker = {
        "weight_dir": str(FIXTURES / "llama3-tied"),
        "tp_rank": 1,
        "max_total_token_num": SLOTS,
        "max_seq_length": None,
        "data_type": "float32",
        "device": "cpu",
    }
    programs = (
        "from tests.backends.engine.test_crowding import assert_crowding_changes_nothing as check\n"
        f"check('llama3-tied', **{shared})",
        f"from tgi_backends.engine.rank import load_rank; load_rank({worker | shared}).follow()",
    )
    ranks = [subprocess.Popen([sys.executable, "-c", program], cwd=FIXTURES.parents[1]) for program in programs]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
