"""Mistral: a sliding window, which is on unless the config says null."""

from collections.abc import Collection

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights


def configure(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=8, sliding_window=4096)
    return blocks.with_windows(blocks.decoder_config(settings, "mistral", positions=131072), settings)


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    return blocks.decoder(config, lambda _: blocks.attention(config) | blocks.mlp(config))


FAMILY = blocks.Family("Mistral", configure, weights)
