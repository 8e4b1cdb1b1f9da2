"""Qwen2 and Qwen2.5: biases on q, k and v, which no key mentions."""

from collections.abc import Collection

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights


def configure(settings: Settings) -> ModelConfig:
    config = blocks.decoder_config(settings, "qwen2", positions=32768)
    return blocks.with_optional_windows(config, settings, settings.integer("max_window_layers", 28, least=0))


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    return blocks.decoder(config, lambda _: blocks.attention(config, biased="qkv") | blocks.mlp(config))


FAMILY = blocks.Family("Qwen2", configure, weights)
