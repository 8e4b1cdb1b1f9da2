"""GPT-NeoX and Pythia: part of each head rotated, and attention and the MLP usually in parallel."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import MEGATRON
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    biased = "qkvo" * config.flag("attention_bias", True)
    attention = config.attention(positions=config.rope(config.rotary_dims()), kv_heads=config.heads, biased=biased)
    parallel = config.flag("use_parallel_residual", True)
    return config.model(
        LayerSpec(attention, config.plain_mlp("intermediate_size"), config.layer_norm(), parallel=parallel)
    )


DEFAULTS = {"max_position_embeddings": 2048, "partial_rotary_factor": 0.25, "hidden_act": "gelu"}
KEYS = {"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"}
NAMES = MEGATRON.but(
    embed="gpt_neox.embed_in",
    layers="gpt_neox.layers",
    norm="gpt_neox.final_layer_norm",
    head="embed_out",
    **dict.fromkeys("qkv", "attention.query_key_value"),
    o="attention.dense",
)
FAMILY = Family("GPTNeoX", describe, DEFAULTS, (NAMES,), KEYS)
