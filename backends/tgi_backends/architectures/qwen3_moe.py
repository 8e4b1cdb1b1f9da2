"""Qwen3-MoE: normalised query and key heads, and sparse layers with no shared expert."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA, STACKED_EXPERTS
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    norm = config.rms_norm()
    dense = LayerSpec(config.attention(qk_norm=norm, biased=config.attention_biases()), config.mlp(), norm)
    return config.model(config.sparse_layers(config.optionally_windowed_layers(dense, 0), config.experts()))


DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
FAMILY = Family("Qwen3Moe", describe, DEFAULTS, (LLAMA, LLAMA.but(**STACKED_EXPERTS)))
