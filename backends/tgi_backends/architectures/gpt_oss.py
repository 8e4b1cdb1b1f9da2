"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA, STACKED_EXPERTS
from tgi_backends.specs.model import ClampedSwiglu, LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    moe = config.required_experts(
        expert=config.mlp(biased=True),
        clamp=ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)),
        router_biased=True,
        normalise_top_k=True,
    )
    layer = LayerSpec(config.attention(sinks=True, biased=config.attention_biases()), moe, config.rms_norm())
    return config.model(config.windowed_layers(layer, lambda index: index % 2 == 0))


DEFAULTS = {
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
NAMES = replace(
    LLAMA.but(**STACKED_EXPERTS | {"router": "mlp.router", "sinks": "self_attn.sinks"}),
    transposed=("experts_gate", "experts_up", "experts_down"),
    interleaved=("experts_gate", "experts_up"),
)
FAMILY = Family("GptOss", describe, DEFAULTS, (NAMES,))
