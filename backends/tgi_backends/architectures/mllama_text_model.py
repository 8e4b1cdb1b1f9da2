"""The decoder of Llama 3.2 Vision: Llama, with gated cross-attention in place of self-attention in some layers."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    norm, crossing = config.rms_norm(), config.integers("cross_attention_layers")
    plain = LayerSpec(config.attention(), config.mlp(), norm)
    gated = replace(plain, gate_size=1, mlp_needs_memory=True)
    cross = gated.with_attention(positions=None, qk_norm=norm, memory_size=config.hidden_size)
    layers = (cross if index in crossing else plain for index in config.layers)
    return config.model(layers, input_only_tokens=8, tied_head=False)


CROSS = {
    **{role: f"cross_attn.{role}_proj" for role in "qkvo"},
    **{role: f"cross_attn.{role}" for role in ("q_norm", "k_norm")},
    "attention_gate": "cross_attn_attn_gate",
    "mlp_gate": "cross_attn_mlp_gate",
}
DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 40,
    "cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
}
FAMILY = Family("Mllama", describe, DEFAULTS, (replace(LLAMA, cross=CROSS),))
