"""Ranks and routers that die or freeze under the real launcher."""

import re
import signal

import pytest

from tests.launcher.faulty import Faulty, generation, token_ids
from tests.launcher.running import LLAMA, wait_for
from tests.router.helpers import events, forcing, metric
from tests.support.fixtures import FIXTURES, cases

CASE = cases(LLAMA)[0]
STREAM = "/generate_stream"
SEEDED = {"seed": 7, "temperature": 1.5, "max_new_tokens": 40, "ignore_eos": True}
WIDE = "語𝄞語𝄞語𝄞"  # a token for each byte
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30, "seed": 3, "logprobs": True}
# After five steps, each is in the middle of something: its stop string, a character, its grammar.
MIXED = [
    generation(CASE, STREAM),
    generation(CASE, decoder_input_details=True, top_n_tokens=2),
    generation(CASE, STREAM, stop=["are mor on two. peo"]),
    generation(CASE, STREAM, grammar=forcing(WIDE), max_new_tokens=30),
    generation(CASE, STREAM, grammar=forcing("語" + WIDE), max_new_tokens=30),
    generation(CASE, STREAM, **SEEDED),
    generation(CASE, repetition_penalty=1.5, frequency_penalty=0.5, watermark=True, **SEEDED),
    ("/v1/chat/completions", CHAT | {"stream": True, "presence_penalty": 1.5, "frequency_penalty": 1}),
]


@pytest.fixture(scope="module")
def server():
    with Faulty(LLAMA, "--num-shard", 2, "--stall-timeout", 6, "--max-restarts", 20, "-g", 500) as launcher:
        yield launcher.wait_for_log("Ready at")


def content(response):
    """With logprobs apart, since a token that is recomputed in a prompt's kernels may round differently."""
    text = re.sub(r'"created":\d+|"id":"[^"]*"', "", response.text.replace(":\n\n", ""))
    number = r'"logprob":(-?[\d.e-]+)'
    return response.status_code, re.sub(number, "", text), [float(each) for each in re.findall(number, text)]


@pytest.mark.parametrize(
    ("number", "fault", "told"),
    [
        (0, "kill", "was killed by SIGKILL"),
        pytest.param(1, "kill", "was killed by SIGKILL", marks=pytest.mark.slow),
        (1, "suspend", "has made no progress"),
        pytest.param(1, "hang", "has made no progress", marks=pytest.mark.slow),
    ],
)
def test_requests_go_on_where_they_stopped(server, number, fault, told):
    undisturbed = [content(server.post(*request).result()) for request in MIXED]
    victim, earlier = server.rank(number), len(server.log)
    answers = server.start_together(victim, MIXED, steps=5)
    server.allow(victim, 5, "hangs") if fault == "hang" else getattr(victim, fault)()
    successor = server.successor(victim)
    server.allow(successor, 0)  # which holds it in its warm-up
    assert (server.http.get("/health").status_code, server.http.get("/info").status_code) == (503, 200)
    late = server.post(*generation(CASE))
    (server.orders / str(successor.pid)).unlink()

    answers = [answer.result() for answer in answers]
    for answer, (status, text, logprobs) in zip(answers, undisturbed, strict=True):
        assert content(answer) == (status, text, pytest.approx(logprobs, abs=1e-4))
    assert [event["token"]["id"] for event in events(answers[0])] == token_ids(late.result()) == CASE["generated_ids"]
    assert [events(answer)[-1]["generated_text"] for answer in answers[2:4]] == ["are mor on two. peo", WIDE]
    assert re.findall(r"The (.*) process (.*?)(?:\.| for)", server.log[earlier:]) == [(f"rank {number}", told)]
    assert server.http.get("/health").status_code == 200
    server.wait_until_idle()


@pytest.mark.slow
def test_a_request_that_was_running_in_two_crashes_fails_alone(server):
    first = server.rank(0)
    twice, streamed = server.start_together(first, [generation(CASE), generation(CASE, STREAM)], steps=3)
    first.kill()
    second = server.successor(first)
    server.allow(second, 4)
    server.wait_until_held(second, 4)
    sent = metric(server.http, "tgi_batch_next_size_sum")
    once = server.post(*generation(CASE))
    wait_for(lambda: metric(server.http, "tgi_batch_next_size_sum") > sent, "the new request")
    second.kill()
    assert (twice.result().status_code, "crashed twice" in twice.result().text) == (424, True)
    *tokens, error = events(streamed.result())
    assert [event["token"]["id"] for event in tokens] == CASE["generated_ids"][: len(tokens)]
    assert error["error_type"] == "generation"
    assert token_ids(once.result()) == CASE["generated_ids"]


def test_a_prompt_that_crashes_every_rank_fails_alone(server):
    server.wait_until_healthy()
    rank, poisoned = server.rank(0), ("/v1/completions", {"prompt": [6, 7, 8, 9], "max_tokens": 9})
    (server.orders / "poison").write_text("7, 8, 9")
    *good, bad = server.start_together(rank, [generation(CASE), generation(CASE), poisoned], steps=0)
    (server.orders / str(rank.pid)).unlink()
    assert (bad.result().status_code, "crashed twice" in bad.result().text) == (424, True)
    assert [token_ids(answer.result()) for answer in good] == [CASE["generated_ids"]] * 2
    (server.orders / "poison").unlink()


def test_a_dead_router_is_restarted_over_the_live_ranks(server):
    server.wait_until_healthy()
    ranks, ready = [server.rank(0), server.rank(1)], server.log.count("Ready at")
    server.start_together(ranks[0], [generation(CASE, max_new_tokens=2000, ignore_eos=True)], steps=2)
    server.router().kill()
    server.wait_until(lambda: server.log.count("Ready at") > ready, "the new router")
    (server.orders / str(ranks[0].pid)).unlink()
    server.assert_answers(CASE)
    server.wait_until_idle()
    assert [server.rank(0), server.rank(1)] == ranks
    assert "The router process was killed by SIGKILL" in server.log


def test_a_signal_during_a_restart_still_drains(server):
    victim = server.rank(1)
    (answer,) = server.start_together(victim, [generation(CASE)], steps=3)
    victim.kill()
    server.process.send_signal(signal.SIGTERM)
    assert token_ids(answer.result()) == CASE["generated_ids"]
    assert (server.process.wait(120), server.survivors(), server.sockets()) == (0, [], [])


@pytest.mark.slow
def test_one_shard_through_a_frozen_load_a_slow_one_idleness_a_slow_step_a_bad_request_and_one_crash_too_many():
    orders = {"load-hangs": "", "load-takes": "5", "poison": "7, 8, 9"}
    with Faulty(LLAMA, "--stall-timeout", 3, "--max-restarts", 1, orders=orders).wait_for_log("Ready at") as server:
        assert "rank 0 process has made no progress for 3 s (--stall-timeout) while loading" in server.log
        rank = server.rank(0)
        with pytest.raises(Exception, match="timeout after"):
            rank.wait(5)
        (server.orders / "step-takes").write_text("5")
        server.assert_answers(CASE)
        assert server.rank(0) == rank

        poisoned = ("/v1/completions", {"prompt": [6, 7, 8, 9], "max_tokens": 9})
        good, bad = server.start_together(rank, [generation(CASE), poisoned], steps=0)
        (server.orders / str(rank.pid)).unlink()
        assert (bad.result().status_code, "MemoryError" in bad.result().text) == (424, True)
        assert token_ids(good.result()) == CASE["generated_ids"]

        (answer,) = server.start_together(rank, [generation(CASE)], steps=3)
        rank.kill()
        assert (answer.result().status_code, "not being restarted" in answer.result().text) == (424, True)
        assert (server.process.wait(60), server.survivors(), server.sockets()) == (1, [], [])
        assert "Giving up after 1 restart" in server.log


@pytest.mark.slow
def test_ranks_that_spin_in_a_collective_while_they_warm_up_are_stalled():
    flags = ("--num-shard", 2, "--stall-timeout", 6, "--max-restarts", 0)
    with Faulty(LLAMA, *flags, orders={"warm-up-spins": ""}) as server:
        assert (server.process.wait(180), server.survivors()) == (1, [])
        assert "The ranks all wait for each other" in server.log


@pytest.mark.slow
def test_embeddings_are_computed_again():
    model = FIXTURES / "mistral-embedding"
    case = cases(model)[0]
    with Faulty(model).wait_for_log("Ready at") as server:
        rank = server.rank(0)
        server.allow(rank, 0)
        answer = server.post("/embed", {"inputs": case["input_ids"]})
        server.wait_until_held(rank, 0)
        rank.kill()
        assert answer.result().json() == [pytest.approx(case["embedding"], abs=2e-3)]
