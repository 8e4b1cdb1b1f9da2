"""Llama 1 to 3.x, with or without Activation Beacon."""

from collections.abc import Collection
from dataclasses import replace

from tgi_backends.architectures import blocks
from tgi_backends.common.settings import Settings
from tgi_backends.specs.beacon import read_beacon
from tgi_backends.specs.model import ModelConfig
from tgi_backends.specs.weights import Weights, WeightSpec


def configure(settings: Settings) -> ModelConfig:
    config = blocks.decoder_config(settings, "llama", positions=2048)
    if not settings.has("beacon_window"):
        return config
    return replace(config, variant="beacon", beacon=read_beacon(settings, config))


def weights(config: ModelConfig, settings: Settings, stored: Collection[str]) -> Weights:
    layer = blocks.attention(config, biased="qkvo" if settings.flag("attention_bias") else "")
    layer |= blocks.mlp(config, biased=settings.flag("mlp_bias"))
    if config.beacon is None:
        return blocks.decoder(config, lambda _: layer)
    layer |= _beacon_twins(layer, config.beacon.twins)
    embedding = WeightSpec("model.beacon_embed_tokens.weight", (1, config.hidden_size))
    return blocks.decoder(config, lambda _: layer) | {"beacon_embed": embedding}


def _beacon_twins(layer: Weights, twins: frozenset[str]) -> Weights:
    projections = twins | {"up", "down"} if "mlp" in twins else twins
    return {
        f"beacon.{role}": replace(spec, name=spec.name.replace(".", ".beacon_", 1))
        for role, spec in layer.items()
        if role.removesuffix(".bias") in projections
    }


FAMILY = blocks.Family("Llama", configure, weights)
