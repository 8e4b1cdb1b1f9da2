"""Command R and R+: attention and the MLP in parallel on one LayerNorm, and scaled logits."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    norm = config.layer_norm(biased=False)
    attention = config.attention(positions=config.rope(interleaved=True), biased=config.attention_biases())
    if config.flag("use_qk_norm"):
        attention = replace(attention, qk_norm=norm, qk_norm_over="each head")
    layer = LayerSpec(attention, config.mlp(), norm, parallel=True, one_norm=True)
    return config.model(layer, logit_scale=config.number("logit_scale", 0.0625))


FAMILY = Family("Cohere", describe, {"max_position_embeddings": 8192, "rope_theta": 5e5, "tie_word_embeddings": True})
