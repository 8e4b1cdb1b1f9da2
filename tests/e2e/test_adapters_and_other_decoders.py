"""LoRA adapters and the path through transformers, under the real launcher."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from openai import OpenAI

from tests.backends.checkpoints.folders import edit_json
from tests.support.adapters import make_adapter
from tests.support.fixtures import TOLERANCE
from tests.support.server import Server
from tests.support.tiny_models import greedy, make_model, random_prompt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = random_prompt(10)
SAVED = {"modules_to_save": ["embed_tokens", "input_layernorm"]}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    base = make_model(root / "base")
    first = make_adapter(base, root / "one", 1)
    second = make_adapter(base, root / "two@2", 2, r=7, target_modules=["k_proj", "down_proj", "lm_head"], **SAVED)
    references = {None: base, "org/first": first, "second": second}
    flag = f"org/first={root / 'one'}, second = {root / 'two@2'},"
    return root / "base", flag, {name: greedy(model, PROMPT, 3) for name, model in references.items()}


def post(server, adapter_id):
    parameters = {"max_new_tokens": 3, "details": True, "ignore_eos": True, "adapter_id": adapter_id}
    body = {"inputs": PROMPT, "parameters": parameters}
    return httpx.post(f"{server.url}/generate", json=body, timeout=300, trust_env=False)


def assert_all_match(server, expected):
    with ThreadPoolExecutor(len(expected)) as pool:
        answers = list(pool.map(lambda name: post(server, name).json(), expected))
    for answer, (ids, logprobs) in zip(answers, expected.values(), strict=True):
        assert [token["id"] for token in answer["details"]["tokens"]] == ids
        assert [token["logprob"] for token in answer["details"]["tokens"]] == pytest.approx(logprobs, abs=TOLERANCE)


def test_three_shards_serve_adapters_on_both_apis(made):
    base, flag, expected = made
    with Server(base, "--num-shard", 3, "--lora-adapters", flag) as server:
        assert_all_match(server, expected)
        refused = post(server, "third")
        assert (refused.status_code, refused.json()["error_type"]) == (422, "validation")
        assert "org/first, second" in refused.json()["error"]

        client = OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=httpx.Client(trust_env=False))
        assert [model.id for model in client.models.list()] == [str(base), "org/first", "second"]
        assert client.models.retrieve("second").id == "second"
        for model, name in (("org/first", "org/first"), ("tgi", None), ("gpt-4", None)):
            answer = client.completions.create(model=model, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0)
            assert answer.choices[0].logprobs.token_logprobs == pytest.approx(expected[name][1][:1], abs=TOLERANCE)
            assert answer.model == (name or str(base))


@pytest.mark.slow
def test_the_triton_kernels_serve_adapters_on_two_shards(made):
    base, flag, expected = made
    env = {"TRITON_INTERPRET": "1", "LORA_ADAPTERS": flag, "CUDA_VISIBLE_DEVICES": ""}
    with Server(base, "--num-shard", 2, "--kernels", "triton", "--max-batch-total-tokens", 256, env=env) as server:
        assert_all_match(server, expected)


@pytest.mark.slow
def test_two_shards_serve_an_adapter_as_the_model(made):
    base, _, expected = made
    edit_json(base.parent / "two@2/adapter_config.json", base_model_name_or_path=str(base))
    with Server(base.parent / "two@2", "--num-shard", 2) as server:
        assert_all_match(server, {None: expected["second"]})


@pytest.mark.slow
def test_a_model_of_transformers_uses_one_of_two_shards(tmp_path):
    reference = make_model(tmp_path, "glm")
    with Server(tmp_path, "--num-shard", 2) as server:
        assert_all_match(server, {None: greedy(reference, PROMPT, 3)})
        assert "on one shard instead of 2" in server.log and "slower path" in server.log
