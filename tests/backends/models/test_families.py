"""Each family and option against transformers."""

import copy

import pytest

from tests.support.engines import generate, ids, logprobs, request, running_engine
from tests.support.fixtures import TOLERANCE
from tests.support.tiny_models import greedy, make_model, random_prompt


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
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(name, tmp_path):
    model_type, config = MODELS[name]
    reference = make_model(tmp_path, model_type, **config)
    # One prompt crosses the original length while decoding. The others begin alike, and are past it by unlike amounts.
    prompts = [random_prompt(28), random_prompt(50), random_prompt(70)]
    expected = [greedy(copy.deepcopy(reference), prompt, 8) for prompt in prompts]
    for kernels in ("cpu", "reference"):
        with running_engine(tmp_path, kernels=kernels, max_step_tokens=24) as engine:
            outputs = generate(engine, *(request(prompt, 8) for prompt in prompts))
        for output, (tokens, token_logprobs) in zip(outputs, expected, strict=True):
            assert ids(output) == tokens
            assert logprobs(output) == pytest.approx(token_logprobs, abs=TOLERANCE)
