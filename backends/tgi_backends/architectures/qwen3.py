"""Qwen3: each query and key head is normalised before the rotation."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    norm = config.rms_norm()
    layer = LayerSpec(config.attention(qk_norm=norm, biased=config.attention_biases()), config.mlp(), norm)
    return config.model(config.optionally_windowed_layers(layer, config.integer("max_window_layers", 28, least=0)))


FAMILY = Family("Qwen3", describe, {"max_position_embeddings": 32768, "head_dim": 128, "sliding_window": 4096})
