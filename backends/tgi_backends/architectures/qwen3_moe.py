"""Qwen3-MoE: normalised query and key heads, and sparse layers with no shared expert."""

from collections.abc import Collection
from dataclasses import replace

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights


def configure(settings: Settings) -> ModelConfig:
    config = blocks.decoder_config(settings.with_defaults(num_key_value_heads=4), "qwen3_moe", positions=32768)
    moe = blocks.moe_config(settings, config.layers, experts=128, top_k=8, expert_size=768)
    return replace(blocks.with_optional_windows(config, settings, first_layer=0), moe=moe)


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    attention = blocks.attention(config, biased="qkvo" if settings.flag("attention_bias") else "")
    attention |= blocks.head_norms(config)
    sparse = blocks.experts(config, stored) if config.moe else {}
    return blocks.decoder(config, lambda n: attention | (sparse if blocks.is_sparse(config, n) else blocks.mlp(config)))


FAMILY = blocks.Family("Qwen3Moe", configure, weights)
