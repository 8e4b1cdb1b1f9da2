"""The real launcher and the published client, against the models' own code."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import InferenceClient
from text_generation import Client
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.fixtures import FIXTURES, SMOLLM, TOLERANCE, cases
from tests.support.server import Server
from tests.support.tiny_models import greedy, make_model, random_prompt

QUICK_SHARDS = {"baichuan-13b": 3, "beacon-llama": 2}
GENERATING = [*QUICK_SHARDS, "llama3-tied", "gguf-llama3-tied", "qwen2-moe", "baichuan-7b", "baichuan2-13b"]
OPERATORS_FLAGS = [
    *("--num-shard", 2, "--trust-remote-code"),
    *("--max-input-length", 1024, "--max-total-tokens", 2048, "--max-batch-total-tokens", 10000),
]


def float32_server(model, shards, *args):
    return Server(FIXTURES / model, "--num-shard", shards, "--dtype", "float32", *args)


def assert_gives(client, case):
    count = len(case["generated_ids"])
    whole = client.generate(case["prompt"], max_new_tokens=count)
    assert [token.id for token in whole.details.tokens] == case["generated_ids"]
    assert [token.logprob for token in whole.details.tokens] == pytest.approx(case["logprobs"], abs=TOLERANCE)
    assert whole.generated_text == case["text"]
    events = list(client.generate_stream(case["prompt"], max_new_tokens=count))
    assert "".join(event.token.text for event in events if not event.token.special) == case["text"]
    assert events[-1].generated_text == case["text"]


def assert_all_match(server, expected):
    client = Client(server.url, timeout=120)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda case: assert_gives(client, case), expected))
    assert_gives(client, expected[0])


def marks_for(name, shards):
    """CI serves each fixture on one number of shards."""
    if shards == QUICK_SHARDS.get(name):
        return ()
    return [pytest.mark.slow] + [pytest.mark.exhaustive] * (name in QUICK_SHARDS or shards != 2)


def plain_cases(name):
    return [case for case in cases(name) if "messages" not in case]


@pytest.mark.parametrize(
    "mode", [["--mode", ""], pytest.param([], marks=pytest.mark.slow)], ids=["empty mode", "no mode"]
)
def test_the_operators_command_serves_baichuan(mode):
    with Server(FIXTURES / "baichuan-13b", *OPERATORS_FLAGS, *mode) as server:
        for case in cases("baichuan-13b"):
            answer = Client(server.url, timeout=120).generate(case["prompt"], max_new_tokens=len(case["generated_ids"]))
            assert [token.id for token in answer.details.tokens] == case["generated_ids"]
        assert "Using the cpu" in server.log


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        pytest.param(name, shards, marks=marks_for(name, shards))
        for name in GENERATING
        for shards in ((1, 2, 3) if name in ("baichuan-13b", "llama3-tied") else (1, 2))
    ],
)
def test_a_fixture_matches(name, shards):
    with float32_server(name, shards) as server:
        assert_all_match(server, plain_cases(name))
        for case in cases(name):
            if "messages" in case:
                limit = len(case["generated_ids"])
                answer = InferenceClient(server.url).chat_completion(case["messages"], max_tokens=limit, temperature=0)
                assert answer.usage.prompt_tokens == len(case["input_ids"])
                assert answer.choices[0].message.content == case["text"]


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_embeddings_match(shards):
    with float32_server("mistral-embedding", shards) as server:
        for case in cases("mistral-embedding"):
            (vector,) = InferenceClient(f"{server.url}/embed").feature_extraction(case["prompt"])
            assert vector == pytest.approx(case["embedding"], abs=TOLERANCE)


@pytest.mark.slow
def test_the_reference_ops_match_in_small_chunks_over_gloo():
    with float32_server("llama3-tied", 3, "--kernels", "reference", "--max-batch-prefill-tokens", 16) as server:
        assert_all_match(server, cases("llama3-tied"))


@pytest.mark.slow
def test_one_head_for_each_shard_with_biases_added_once(tmp_path):
    options = {"num_attention_heads": 4, "attention_bias": True, "mlp_bias": True}
    reference, prompt = make_model(tmp_path, **options), random_prompt(20)
    tokens, logprobs = greedy(reference, prompt, 8)
    with float32_server(tmp_path, 4) as server:
        client = InferenceClient(server.url)
        details = client.text_generation(prompt, max_new_tokens=8, details=True).details
    assert [token.id for token in details.tokens] == tokens
    assert [token.logprob for token in details.tokens] == pytest.approx(logprobs, abs=TOLERANCE)


def test_smollm_matches_transformers():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = []
    for prompt in ("The tide comes in twice a day because", "def fibonacci(n):\n", "Emoji: 🙂🙃🙂🙃🙂🙃"):
        tokens, logprobs = greedy(reference, tokenizer.encode(prompt), 12)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        expected.append({"prompt": prompt, "generated_ids": tokens, "logprobs": logprobs, "text": text})
    with Server(SMOLLM, "--dtype", "float32", "--num-shard", 2) as server:
        assert_all_match(server, expected)
