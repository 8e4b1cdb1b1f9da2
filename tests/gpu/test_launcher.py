"""Every fixture through the launcher on the Triton kernels, in the interpreter."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.fixtures import FIXTURES, SMOLLM, TOLERANCE, cases
from tests.support.server import Server

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
TOKENS = 3
PATIENCE = 1500  # seconds
FULL_WINDOW = 33  # more tokens than any fixture's sliding or compressing window


def ask(model, case, shards, *flags):
    flags = ("--kernels", "triton", "--num-shard", shards, *flags)
    with (
        Server(model, *flags, env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}, timeout=PATIENCE) as server,
        httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as client,
    ):
        assert "Using the triton kernels" in server.log
        if "embedding" in case:
            return client.post("/embed", json={"inputs": case["prompt"]}).raise_for_status().json()[0]
        body = {"inputs": case["prompt"], "parameters": {"max_new_tokens": TOKENS, "details": True}}
        return client.post("/generate", json=body).raise_for_status().json()["details"]["tokens"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_fixture_on_one_and_two_shards(name):
    plain = sorted((case for case in cases(name) if "messages" not in case), key=lambda case: len(case["input_ids"]))
    case = next((case for case in plain if len(case["input_ids"]) >= FULL_WINDOW), plain[-1])
    with ThreadPoolExecutor() as pool:  # side by side, since the interpreter uses one core
        answers = list(pool.map(lambda shards: ask(FIXTURES / name, case, shards, "--dtype", "float32"), (1, 2)))
    for answer in answers:
        if "embedding" in case:
            assert answer == pytest.approx(case["embedding"], abs=TOLERANCE)
        else:
            assert [token["id"] for token in answer] == case["generated_ids"][:TOKENS]
            assert [token["logprob"] for token in answer] == pytest.approx(case["logprobs"][:TOKENS], abs=TOLERANCE)


def test_baichuan_13b_on_two_shards_with_an_empty_mode():
    case = cases("baichuan-13b")[0]
    answer = ask(FIXTURES / "baichuan-13b", case, 2, "--mode", "")
    assert [token["id"] for token in answer] == case["generated_ids"][:TOKENS]


@pytest.mark.exhaustive
@pytest.mark.timeout(2 * PATIENCE)
def test_smollm_gives_the_tokens_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = "The capital of France is"
    inputs = AutoTokenizer.from_pretrained(SMOLLM)(prompt, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    expected = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:].tolist()

    assert [token["id"] for token in ask(SMOLLM, {"prompt": prompt}, 1)] == expected
