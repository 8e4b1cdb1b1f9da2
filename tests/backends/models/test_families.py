"""Each family and option against transformers."""

import copy
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.families import FAMILIES, MODELS
from tests.support.fixtures import TOLERANCE
from tests.support.ranks import answers, rank_processes
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model

# One prompt crosses the original length while decoding. The others begin alike, and are past it by unlike amounts.
PROMPTS = [random_prompt(28), random_prompt(50), random_prompt(70)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model's folder, and transformers' answers to the prompts."""

    @cache
    def make(name):
        folder, (model_type, config) = tmp_path_factory.mktemp("model"), MODELS[name]
        reference = make_model(folder, model_type, **config)
        return folder, [greedy(copy.deepcopy(reference), prompt, 8) for prompt in PROMPTS]

    return make


@pytest.fixture(scope="module")
def sharded_answers():
    with rank_processes(3) as function:
        yield function


def assert_alike(found, expected):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(found, expected, strict=True):
        assert tokens == expected_tokens[: len(tokens)]
        assert logprobs == pytest.approx(expected_logprobs[: len(tokens)], abs=TOLERANCE)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_one_shard(made, name, kernels):
    folder, expected = made(name)
    assert check_model(Kvargs(str(folder))).config.family.removesuffix("_text") == MODELS[name][0].removesuffix("_text")
    assert_alike(answers(folder, PROMPTS, 8, kernels=kernels, max_step_tokens=24), expected)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("name", FAMILIES)
def test_shards(made, sharded_answers, name, world_size):
    folder, expected = made(name)
    assert_alike(sharded_answers(folder, PROMPTS, 8, world_size, kernels="cpu", max_step_tokens=24), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_triton(made, name):
    folder, expected = made(name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_alike(answers(folder, PROMPTS[:1], 2, kernels="triton", device=device, max_step_tokens=32), expected[:1])


def test_published_gpt2(sharded_answers):
    folder = locate_model("openai-community/gpt2")
    reference = AutoModelForCausalLM.from_pretrained(folder)
    prompts = AutoTokenizer.from_pretrained(folder)(["The capital of France is", "def fibonacci(n):"]).input_ids
    expected = [greedy(reference, prompt, 12) for prompt in prompts]
    assert_alike(answers(folder, prompts, 12), expected)
    assert_alike(sharded_answers(folder, prompts, 12, 2), expected)


def test_a_sequence_ends_with_the_table_of_positions(made):
    model = TpPartModel({"weight_dir": made("gpt2")[0], "max_seq_length": 5000, "max_total_token_num": 1024})
    assert model.limits.max_seq_length == 256
    assert "no more positions" in model.limits.notes[0]
