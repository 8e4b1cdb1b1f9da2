"""DeepSeek V2: latent attention, and many small experts beside shared ones."""

from dataclasses import replace

from tgi_backends.architectures.parts import deepseek
from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    biased = config.flag("mlp_bias")
    moe = deepseek.routed_experts(config, biased)
    if moe and moe.normalise_top_k:  # the authors' code either normalises or scales, and transformers only scales
        moe = replace(moe, weight_scale=1.0) if moe.experts_per_token > 1 else replace(moe, normalise_top_k=False)
    dense = LayerSpec(deepseek.latent_attention(config, interleaved=True), config.mlp(biased=biased), config.rms_norm())
    return config.model(deepseek.decoder_layers(config, dense, moe))


DEFAULTS = deepseek.SHARED_DEFAULTS | {
    "max_position_embeddings": 2048,
    "moe_intermediate_size": 1407,
    "n_shared_experts": 2,
}
FAMILY = Family("DeepseekV2", describe, DEFAULTS, deepseek.SPELLINGS, deepseek.KEYS)
