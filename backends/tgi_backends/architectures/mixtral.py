"""Mixtral: every layer is sparse, and the chosen experts' weights sum to one."""

from collections.abc import Collection
from dataclasses import replace

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights


def configure(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(num_key_value_heads=8, rope_theta=1e6)
    config = blocks.decoder_config(settings, "mixtral", positions=131072, eps=1e-5)
    moe = blocks.moe_config(settings, config.layers, experts=8, top_k=2, expert_size=config.intermediate_size)
    if moe is None:
        settings.refuse("num_local_experts", "set it to at least 1")
    return replace(blocks.with_windows(config, settings), moe=replace(moe, normalise_top_k=True))


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    if any(name.endswith(".mlp.gate.weight") for name in stored):  # the names inside transformers 5
        experts = blocks.experts(config, stored)
    else:
        experts = blocks.experts(config, stored, "block_sparse_moe.", {"gate": "w1", "up": "w3", "down": "w2"})
    return blocks.decoder(config, lambda _: blocks.attention(config) | experts)


FAMILY = blocks.Family("Mixtral", configure, weights)
