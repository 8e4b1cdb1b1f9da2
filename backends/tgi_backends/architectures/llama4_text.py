"""Llama 4: chunked attention in the layers with RoPE, a temperature in the others, and a shared expert."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec, Temperature


def describe(config: Config) -> ModelSpec:
    norm, full = config.rms_norm(), config.attention(positions=None, biased=config.attention_biases())
    chunked = replace(
        full,
        positions=config.rope(interleaved=True),
        qk_norm=replace(norm, weighted=False) if config.flag("use_qk_norm", True) else None,
        chunk=config.optional_integer("attention_chunk_size"),
    )
    if config.values.get("attn_temperature_tuning", True):  # the first configs have a 4 here
        full = replace(
            full, temperature=Temperature(config.integer("floor_scale", 8192), config.number("attn_scale", 0.1))
        )
    dense = config.mlp(config.size("intermediate_size_mlp"))
    moe = config.experts(scoring="sigmoid", scales_inputs=True, shared=config.mlp(), shared_is_gated=False)
    step = config.integer("interleave_moe_layer_step", 1)
    sparse = config.integers("moe_layers") if config.has("moe_layers") else config.layers[step - 1 :: step]
    rotated = config.rotated_layers()
    config.require(
        layer_types=["chunked_attention" if each and chunked.chunk else "full_attention" for each in rotated]
    )
    return config.model(
        LayerSpec(chunked if rotated[index] else full, moe if moe and index in sparse else dense, norm)
        for index in config.layers
    )


# A `text_config` may leave out every key that has its default.
DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "max_position_embeddings": 131072,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "intermediate_size_mlp": 16384,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "attention_chunk_size": 8192,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
}
# Quantised checkpoints have a matrix for each expert.
SPLIT = LLAMA.but(
    **{role: module.replace("mlp.", "feed_forward.") for role, module in LLAMA.modules.items() if role != "router"},
    router="feed_forward.router",
)
STACKED = replace(SPLIT, transposed=("experts_gate", "experts_up", "experts_down")).but(
    experts_gate="feed_forward.experts.gate_up_proj",
    experts_up="feed_forward.experts.gate_up_proj",
    experts_down="feed_forward.experts.down_proj",
)
SPELLINGS = (STACKED, *STACKED.inside_vision_model(), SPLIT, *SPLIT.inside_vision_model())
FAMILY = Family("Llama4", describe, DEFAULTS, SPELLINGS, aliases=("llama4", "Llama4ForConditionalGeneration"))
