"""Every fixture gives what its authors' code gives, however the engine cuts up the work."""

import numpy as np
import pytest

from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import TOLERANCE, cases

GENERATORS = [
    "baichuan-13b",
    "baichuan-7b",
    "baichuan2-13b",
    "beacon-llama",
    "gguf-llama3-tied",
    "llama3-tied",
    "qwen2-moe",
]
SETTINGS = {
    "reference": {"kernels": "reference"},
    "cpu": {"kernels": "cpu"},
    "chunked": {"max_step_tokens": 7},
    "overlapped": {"overlap": True},
    "padded": {"kernels": "reference", "cuda_graphs": [1, 4, 16], "overlap": True, "max_step_tokens": 50},
    "speculating": {"speculate": 4},
    "uncached": {"prefix_caching": False},
}


def assert_matches(output, case):
    assert ids(output) == case["generated_ids"], case["name"]
    assert logprobs(output) == pytest.approx(case["logprobs"], abs=TOLERANCE)
    assert output.finish.text == case["text"]


def requests_for(name):
    return [request(case["input_ids"], len(case["generated_ids"])) for case in cases(name)]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", GENERATORS)
def test_generation_matches_batched_and_then_alone_from_the_cache(name, setting):
    with running_engine(name, **SETTINGS[setting]) as engine:
        for output, case in zip(generate(engine, *requests_for(name)), cases(name), strict=True):
            assert_matches(output, case)
        for one, case in zip(requests_for(name), cases(name), strict=True):
            assert_matches(*generate(engine, one), case)
        assert engine.stats().slots_in_use == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["llama3-tied", "beacon-llama"])
def test_a_pool_that_holds_one_long_request_still_serves_all(name, overlap):
    longest = max(len(case["input_ids"]) + len(case["generated_ids"]) for case in cases(name))
    slots = 160 if name == "beacon-llama" else longest
    with running_engine(name, max_total_token_num=slots, overlap=overlap) as engine:
        outputs = generate(engine, *[one for _ in range(4) for one in requests_for(name)])
        for output, case in zip(outputs, 4 * cases(name), strict=True):
            assert_matches(output, case)


@pytest.mark.parametrize("setting", ["reference", "cpu", "chunked", "overlapped", "padded"])
def test_embeddings_match(setting):
    expected = cases("mistral-embedding")
    with running_engine("mistral-embedding", **SETTINGS[setting]) as engine:
        for state, case in zip(engine.embed([case["input_ids"] for case in expected]), expected, strict=True):
            assert state / np.linalg.norm(state) == pytest.approx(case["embedding"], abs=TOLERANCE)
