"""Granite: multipliers on the embedding, the attention scores, each block and the logits."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(scale=config.number("attention_multiplier", 1), biased=config.attention_biases())
    mlp, residual_scale = config.mlp(biased=config.flag("mlp_bias")), config.number("residual_multiplier", 1)
    return config.model(
        LayerSpec(attention, mlp, config.rms_norm(), residual_scale=residual_scale),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


FAMILY = Family("Granite", describe, {"max_position_embeddings": 2048})
