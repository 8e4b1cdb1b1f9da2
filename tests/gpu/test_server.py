"""The whole server over HTTP with its default settings, started without the installed commands."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

pytest.importorskip("triton")

from tests.gpu.settings import ON_GPU
from tests.gpu.test_fixtures import ROUNDING, chosen_cases
from tests.support.fixtures import FIXTURES
from tests.support.server import Server

pytestmark = pytest.mark.slow

NAME = "llama3-tied"
CLIENTS = 32 if ON_GPU else 2


@pytest.fixture(scope="module")
def client():
    # A bounded cache, since other checks share the GPU. Only the interpreter has to be asked for the kernels.
    flags = ("--dtype", "float16", "--num-shard", 1, "--max-total-tokens", 512, "--max-batch-total-tokens", 8192)
    flags += () if ON_GPU else ("--kernels", "triton")
    with (
        Server(FIXTURES / NAME, *flags, launcher=[sys.executable, "-m", "tgi_launcher"]) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
    ):
        yield client
        assert "Traceback" not in server.log


def check_tokens(tokens, case):
    """The float32 reference's tokens, as far as the first near tie."""
    assert len(tokens) == len(case["generated_ids"])
    for token, expected, logprob in zip(tokens, case["generated_ids"], case["logprobs"], strict=True):
        assert token["logprob"] == pytest.approx(logprob, abs=ROUNDING["float16"][1])
        if token["id"] != expected:
            assert case["min_margin"] < 2 * ROUNDING["float16"][1]
            break


def stream(client, case):
    body = {"inputs": case["prompt"], "parameters": {"max_new_tokens": len(case["generated_ids"])}}
    lines = client.post("/generate_stream", json=body).raise_for_status().text.split("\n")
    return [json.loads(line.removeprefix("data:"))["token"] for line in lines if line.startswith("data:")]


def test_no_kernel_has_fallen_back(client):
    info = client.get("/info").raise_for_status().json()
    assert (info["kernels"], info["kernel_fallbacks"]) == ("triton", {})


def test_streams_that_keep_arriving_beside_a_grammar(client):
    plain = [case for case in chosen_cases(NAME) if "messages" not in case] * 2 * CLIENTS
    body = {"inputs": "a", "parameters": {"max_new_tokens": 8, "grammar": {"type": "regex", "value": "[0-9]{2}"}}}
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = pool.map(lambda case: stream(client, case), plain)
        assert re.fullmatch("[0-9]{2}", client.post("/generate", json=body).raise_for_status().json()["generated_text"])
        for tokens, case in zip(answers, plain, strict=True):
            check_tokens(tokens, case)


def test_sampled_completion(client):
    body = {"prompt": "a", "max_tokens": 3, "temperature": 0.8, "top_p": 0.9, "seed": 1, "ignore_eos": True}
    assert client.post("/v1/completions", json=body).raise_for_status().json()["usage"]["completion_tokens"] == 3
