"""Mistral: a sliding window, which is on unless the config says null."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    return config.model(config.windowed_layers(LayerSpec(config.attention(), config.mlp(), config.rms_norm())))


DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
FAMILY = Family("Mistral", describe, DEFAULTS)
