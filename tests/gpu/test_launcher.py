"""Every fixture through the launcher on the Triton kernels, in the interpreter."""

import httpx
import pytest

from tests.support.fixtures import FIXTURES, TOLERANCE, cases
from tests.support.server import Server

pytest.importorskip("triton")

TOKENS = 3


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", sorted(path.parent.name for path in FIXTURES.glob("*/expected.json")))
def test_fixture(name, shards):
    # The longest case is the one that fills windows, and the interpreter's time hardly depends on length.
    case = max(cases(name), key=lambda case: len(case["input_ids"]) * ("messages" not in case))
    flags = ("--kernels", "triton", "--dtype", "float32", "--num-shard", shards)
    with (
        Server(FIXTURES / name, *flags, env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
    ):
        assert "Using the triton kernels" in server.log
        if "embedding" in case:
            embedding = client.post("/embed", json={"inputs": case["prompt"]}).raise_for_status().json()[0]
            assert embedding == pytest.approx(case["embedding"], abs=TOLERANCE)
            return
        body = {"inputs": case["prompt"], "parameters": {"max_new_tokens": TOKENS, "details": True}}
        tokens = client.post("/generate", json=body).raise_for_status().json()["details"]["tokens"]
    assert [token["id"] for token in tokens] == case["generated_ids"][:TOKENS]
    assert [token["logprob"] for token in tokens] == pytest.approx(case["logprobs"][:TOKENS], abs=TOLERANCE)
