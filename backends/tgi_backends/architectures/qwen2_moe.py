"""Qwen2-MoE: dense and sparse layers by config, and a gated expert that every token uses."""

from collections.abc import Collection
from dataclasses import replace

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights, WeightSpec


def configure(settings: Settings) -> ModelConfig:
    if settings.flag("use_sliding_window"):
        settings.refuse("use_sliding_window", "releases of transformers disagree on its meaning, so set it to false")
    config = blocks.decoder_config(settings, "qwen2_moe", positions=32768)
    moe = blocks.moe_config(settings, config.layers, experts=60, top_k=4, expert_size=1408)
    shared_size = settings.integer("shared_expert_intermediate_size", 5632)
    return replace(config, moe=replace(moe, shared_expert_size=shared_size) if moe else None)


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    attention = blocks.attention(config, biased="qkv" if settings.flag("qkv_bias", True) else "")
    sparse: Weights = {}
    if config.moe:
        width = config.moe.shared_expert_size
        sparse = blocks.experts(config, stored)
        sparse |= blocks.gated_mlp(config, "shared.", "mlp.shared_expert.", width, "shared_expert")
        sparse["shared_gate"] = WeightSpec("mlp.shared_expert_gate.weight", (1, config.hidden_size))
    return blocks.decoder(config, lambda n: attention | (sparse if blocks.is_sparse(config, n) else blocks.mlp(config)))


FAMILY = blocks.Family("Qwen2Moe", configure, weights)
