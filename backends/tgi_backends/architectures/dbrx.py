"""DBRX: clipped q, k and v, and all experts in three tall matrices."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import MOSAIC_KEYS, Family
from tgi_backends.architectures.parts.names import GPT, Names
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    # The key is the p of the norm that the experts' weights are divided by, or null for none.
    config.require(weight_norm=1)
    is_normalised = config.section("ffn_config").values.get("moe_normalize_expert_weights", 1) is not None
    attention = config.attention(clip=config.optional_number("clip_qkv"))
    moe = config.required_experts(normalise_top_k=is_normalised)
    return config.model(LayerSpec(attention, moe, config.layer_norm(biased=False)))


DEFAULTS = {"max_position_embeddings": 2048, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 1}
KEYS = {
    **MOSAIC_KEYS,
    "attn_config.clip_qkv": "clip_qkv",
    "attn_config.rope_theta": "rope_theta",
    "ffn_config.ffn_act_fn.name": "hidden_act",
    "ffn_config.ffn_hidden_size": "intermediate_size",
    "ffn_config.moe_num_experts": "num_experts",
    "ffn_config.moe_top_k": "num_experts_per_tok",
    "ffn_config.moe_normalize_expert_weights": "weight_norm",
}
BLOCKS = GPT.but(
    layers="transformer.blocks",
    norm="transformer.norm_f",
    attention_norm="norm_attn_norm.norm_1",
    **dict.fromkeys("qkv", "norm_attn_norm.attn.Wqkv"),
    o="norm_attn_norm.attn.out_proj",
    mlp_norm="norm_attn_norm.norm_2",
    router="ffn.router.layer",
)


def _with_experts(module: str) -> Names:
    return BLOCKS.but(experts_gate=f"{module}.w1", experts_up=f"{module}.v1", experts_down=f"{module}.w2")


TALL = replace(
    _with_experts("ffn.experts.mlp"),
    transposed=("experts_down",),
    reshaped=("experts_gate", "experts_up", "experts_down"),
)
# Conversions for quantising have a matrix for each expert, and some have one each for q, k and v.
SPLIT = _with_experts("ffn.experts.mlp.{}")
ALL_SPLIT = SPLIT.but(**{role: f"norm_attn_norm.attn.{role}_proj" for role in "qkv"})
SPELLINGS = (TALL, SPLIT, ALL_SPLIT, _with_experts("ffn.experts.mlp_experts.{}"))
FAMILY = Family("Dbrx", describe, DEFAULTS, SPELLINGS, KEYS, ("dbrx_converted",))
