"""Llama 1 to 3.x, with or without Activation Beacon."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.beacon import read_beacon
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(biased=config.attention_biases())
    spec = config.model(LayerSpec(attention, config.mlp(biased=config.flag("mlp_bias")), config.rms_norm()))
    if not config.has("beacon_window"):
        return spec
    return replace(spec, variant="beacon", cache_policy=read_beacon(config, spec))


FAMILY = Family("Llama", describe, {"max_position_embeddings": 2048})
