"""Every fixture through the launcher on the Triton kernels, in the interpreter."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tests.support.server import Server

pytest.importorskip("triton")

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
TOKENS = 3
FULL_WINDOW = 33  # more tokens than any fixture's sliding or condensing window


def ask(name, case, shards):
    flags = ("--kernels", "triton", "--dtype", "float32", "--num-shard", shards)
    with (
        Server(FIXTURES / name, *flags, env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
    ):
        assert "Using the triton kernels" in server.log
        if "embedding" in case:
            return client.post("/embed", json={"inputs": case["prompt"]}).raise_for_status().json()[0]
        body = {"inputs": case["prompt"], "parameters": {"max_new_tokens": TOKENS, "details": True}}
        return client.post("/generate", json=body).raise_for_status().json()["details"]["tokens"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "llama3-tied" else pytest.mark.slow) for name in NAMES]
)
def test_fixture_on_one_and_two_shards(name):
    plain = sorted((case for case in cases(name) if "messages" not in case), key=lambda case: len(case["input_ids"]))
    case = next((case for case in plain if len(case["input_ids"]) >= FULL_WINDOW), plain[-1])
    with ThreadPoolExecutor() as pool:  # side by side, since the interpreter uses one core
        answers = list(pool.map(partial(ask, name, case), (1, 2)))
    for answer in answers:
        if "embedding" in case:
            assert answer == pytest.approx(case["embedding"], abs=TOLERANCE)
        else:
            assert [token["id"] for token in answer] == case["generated_ids"][:TOKENS]
            assert [token["logprob"] for token in answer] == pytest.approx(case["logprobs"][:TOKENS], abs=TOLERANCE)
