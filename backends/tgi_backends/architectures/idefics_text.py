"""The decoder of Idefics 1: Llama, with a gated cross-attention layer before every few of its own, and added tokens."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    norm, tower = config.rms_norm(), config.section("vision_config")
    plain = LayerSpec(config.attention(kv_heads=config.heads), config.mlp(), norm)
    is_vector = config.choice("alpha_type", ("float", "vector")) == "vector"
    cross = replace(plain, gate_size=config.hidden_size if is_vector else 1).with_attention(
        positions=None,
        qk_norm=norm if config.flag("qk_layer_norms") else None,
        memory_size=tower.integer(tower.first_of("embed_dim", "hidden_size"), 768),
    )
    interval = config.integer("cross_layer_interval", 1)
    return config.model(
        (layer for index in config.layers for layer in ([plain] if index % interval else [cross, plain])),
        vocab_size=config.size("vocab_size") + config.integer("additional_vocab_size", 0, least=0),
    )


CROSS = {
    "layers": "model.gated_cross_attn_layers",
    **{role: f"cross_attn.{role}_proj" for role in "qkvo"},
    **{f"{role}_norm": f"cross_attn.{role}_layer_norm" for role in "qk"},
    "attention_gate": "alpha_cross_attn",
    "mlp_gate": "alpha_dense",
}
ADDED_TOKENS = {
    "model.embed_tokens.weight": "model.embed_tokens.additional_embedding.weight",
    "lm_head.weight": "lm_head.additional_fc.weight",
}
DEFAULTS = {"vocab_size": 32000, "max_position_embeddings": 2048}
FAMILY = Family("Idefics", describe, DEFAULTS, (replace(LLAMA, cross=CROSS, continued=ADDED_TOKENS),))
