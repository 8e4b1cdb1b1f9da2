"""A real shard process under each package of the protocol."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapter.client import Router
from tests.launcher.running import LLAMA, wait_for
from tests.support.fixtures import cases

CASES = [case for case in cases(LLAMA) if "messages" not in case]
PROBE_ID = 2**64 - 1


@pytest.fixture(params=[1, 2, 3], ids="v{}".format)
def router(request, shard):
    router = Router(shard.socket, request.param)
    router.start()
    return router


def expected_request(router, number):
    return router.request(number, CASES[number]["prompt"], len(CASES[number]["generated_ids"]))


def test_merged_batches_give_the_expected_tokens(router):
    router.decode_to_end(*(router.prefill(number, expected_request(router, number)) for number in range(len(CASES))))
    for number, case in enumerate(CASES):
        finish = router.finish(number)
        assert router.ids(number) == case["generated_ids"]
        assert (finish.text, finish.generated_tokens) == (case["text"], len(case["generated_ids"]))


def test_prompt_details_come_once_and_top_tokens_with_each_token(router):
    case = CASES[0]
    router.generate(router.request(0, case["prompt"], 4, prefill_logprobs=True, top_n_tokens=3))
    first, *rest = router.generations[0]
    assert first.prefill_tokens.ids == case["input_ids"]
    assert math.isnan(first.prefill_tokens.logprobs[0])
    assert not any(generation.HasField("prefill_tokens") for generation in rest)
    if router.version == 1:
        tops = [generation.top_tokens for generation in router.generations[0]]
    else:
        tops = [top for generation in router.generations[0] for top in generation.top_tokens]
    assert [(top.ids[0], len(top.is_special)) for top in tops] == [(best, 3) for best in case["generated_ids"][:4]]
    assert [top.logprobs[0] for top in tops] == pytest.approx(case["logprobs"][:4], abs=2e-3)


def test_a_temperature_samples_without_do_sample(router):
    router.generate(router.request(0, "The", 3, {"temperature": 0.7, "seed": PROBE_ID}), router.request(1, "The", 3))
    assert router.finish(0).seed == PROBE_ID
    assert not router.finish(1).HasField("seed")


def test_probes_overlap_a_batch_and_each_other(shard, router):
    def probe(_):
        prober = Router(shard.socket, router.version)
        answer = prober.prefill(PROBE_ID, prober.request(PROBE_ID, "liveness", 1, truncate=10))
        return answer.HasField("batch"), prober.finish(PROBE_ID).generated_tokens

    running = router.prefill(0, expected_request(router, 0))
    with ThreadPoolExecutor(4) as pool:
        probes = pool.map(probe, range(4))
        router.decode_to_end(running)
    assert list(probes) == [(False, 1)] * 4
    assert router.ids(0) == CASES[0]["generated_ids"]


def test_bad_requests_spare_their_neighbour(router):
    bad = [router.request(1, "word " * 3000, 5, truncate=9000)]
    if router.version > 1:
        bad.append(router.request(2, "a", 5, {"grammar": "([", "grammar_type": router.pb.GRAMMAR_TYPE_REGEX}))
    lasting = router.request(9, "a", 2000, stopping={"ignore_eos_token": True})  # so that no bad one is left alone
    answer = router.prefill(0, expected_request(router, 0), lasting, *bad)
    while answer.batch.request_ids != [9]:
        answer = router.call("Decode", batches=[answer.batch])
    assert router.ids(0) == CASES[0]["generated_ids"]
    assert [(router.finish(each.id).text, len(router.ids(each.id))) for each in bad] == [("", 1)] * len(bad)


def test_a_cleared_batch_frees_its_slots(shard):
    router = Router(shard.socket, 3)
    router.start()
    router.prefill(0, router.request(0, "The ferry", 2000, stopping={"ignore_eos_token": True}))
    wait_for(lambda: router.call("Stats").slots_in_use > 0, "the request to run")
    router.call("ClearCache", id=0)
    wait_for(lambda: router.call("Stats").slots_in_use == 0, "its slots")


def test_the_log_is_what_tgis_launcher_parses(shard):
    records = [json.loads(line) for line in shard.wait_for_log("Shard ready").log.splitlines()]
    assert ("INFO", True) in {(each["record"]["level"]["name"], "Shard ready" in each["text"]) for each in records}
