"""Qwen3: each query and key head is normalised before the rotation."""

from collections.abc import Collection

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights


def configure(settings: Settings) -> ModelConfig:
    config = blocks.decoder_config(settings.with_defaults(head_dim=128), "qwen3", positions=32768)
    return blocks.with_optional_windows(config, settings, settings.integer("max_window_layers", 28, least=0))


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    attention = blocks.attention(config, biased="qkvo" if settings.flag("attention_bias") else "")
    return blocks.decoder(config, lambda _: attention | blocks.head_norms(config) | blocks.mlp(config))


FAMILY = blocks.Family("Qwen3", configure, weights)
