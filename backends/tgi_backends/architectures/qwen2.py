"""Qwen2 and Qwen2.5: biases on q, k and v, which no key mentions."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    layer = LayerSpec(config.attention(biased="qkv"), config.mlp(), config.rms_norm())
    return config.model(config.optionally_windowed_layers(layer, config.integer("max_window_layers", 28, least=0)))


FAMILY = Family("Qwen2", describe, {"max_position_embeddings": 32768, "sliding_window": 4096})
