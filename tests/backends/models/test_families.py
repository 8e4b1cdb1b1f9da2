"""Each family and option against transformers."""

import copy
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.fixtures import TOLERANCE
from tests.support.ranks import answers, rank_processes
from tests.support.tiny_models import greedy, make_model, random_prompt
from tgi_backends.hub.locate import locate_model
from tgi_backends.models import TpPartModel
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.check import check_model


def rope(kind, positions=256, **parameters):
    return {
        "max_position_embeddings": positions,
        "rope_parameters": {"rope_type": kind, "rope_theta": 500, **parameters},
    }


ORIGINAL = {"original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28, "intermediate_size": 100}
MODELS = {
    "multi-head": ("llama", {"num_key_value_heads": 6}),
    "one KV head, wide heads": ("llama", {"num_key_value_heads": 1, "head_dim": 40}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "linear": ("llama", rope("linear", factor=3.0)),
    "dynamic": ("llama", rope("dynamic", positions=32, factor=4.0)),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn": ("llama", rope("yarn", factor=8.0, **ORIGINAL)),
    "yarn with options": (
        "llama",
        rope("yarn", factor=8.0, beta_fast=4, truncate=False, attention_factor=1.3, **ORIGINAL),
    ),
    "longrope": ("llama", rope("longrope", short_factor=[1.1] * 6, long_factor=[1, 2, 3, 4, 5, 6], **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 100}),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 37, "mlp_only_layers": [0]}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "gpt2": ("gpt2", {"num_key_value_heads": 6, "n_inner": 101, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2, unscaled": ("gpt2", {"num_key_value_heads": 6, "scale_attn_weights": False, "activation_function": "gelu"}),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 9,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
            "query_pre_attn_scalar": 5,
        },
    ),
}
# One prompt crosses the original length while decoding. The others begin alike, and are past it by unlike amounts.
PROMPTS = [random_prompt(28), random_prompt(50), random_prompt(70)]
FAMILIES = ["biases", "qwen2-moe", "gpt2", "gemma2"]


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
    assert check_model(Kvargs(str(folder))).config.family == MODELS[name][0]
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
