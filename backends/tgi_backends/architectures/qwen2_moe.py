"""Qwen2-MoE: dense and sparse layers by config, and a gated expert that every token uses."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA, STACKED_EXPERTS
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    if config.flag("use_sliding_window"):
        config.refuse("use_sliding_window", "releases of transformers disagree on its meaning, so set it to false")
    attention = config.attention(biased="qkv" if config.flag("qkv_bias", True) else "")
    dense = [LayerSpec(attention, config.mlp(), config.rms_norm())] * len(config.layers)
    moe = config.experts(shared=config.mlp(config.size("shared_expert_intermediate_size")))
    return config.model(config.sparse_layers(dense, moe))


DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}
FAMILY = Family("Qwen2Moe", describe, DEFAULTS, (LLAMA, LLAMA.but(**STACKED_EXPERTS)))
