"""GPT-2: learned positions, LayerNorm, a plain GELU MLP, and matrices that are stored transposed."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GPT
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Learned


def describe(config: Config) -> ModelSpec:
    config.require(add_cross_attention=False)
    scale = config.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    attention = config.attention(positions=Learned(config.positions), kv_heads=config.heads, scale=scale, biased="qkvo")
    mlp = config.plain_mlp("n_inner", "activation_function")
    layer = LayerSpec(attention, mlp, config.layer_norm())
    if config.flag("scale_attn_by_inverse_layer_idx"):
        return config.model(layer.with_attention(scale=scale / (index + 1)) for index in config.layers)
    return config.model(layer)


DEFAULTS = {
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "vocab_size": 50257,
    "activation_function": "gelu_new",
    "tie_word_embeddings": True,
}
NAMES = replace(GPT, transposed=("q", "k", "v", "o", "up", "down"))
FAMILY = Family("GPT2", describe, DEFAULTS, (NAMES,))
