"""GPT-2: learned positions, LayerNorm, a plain GELU MLP, and matrices that are stored transposed."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import Names
from tgi_backends.common.errors import Inexpressible
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Learned


def describe(config: Config) -> ModelSpec:
    if config.flag("add_cross_attention"):
        config.refuse("add_cross_attention", "our GPT-2 is a decoder alone", Inexpressible)
    scale = config.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    attention = config.attention(positions=Learned(config.positions), scale=scale, biased="qkvo")
    mlp = config.mlp(config.integer("n_inner", 4 * config.hidden_size), "activation_function", gated=False, biased=True)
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
NAMES = Names(
    {
        "embed": "transformer.wte",
        "positions_embed": "transformer.wpe",
        "layers": "transformer.h",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "attention_norm": "ln_1",
        **dict.fromkeys("qkv", "attn.c_attn"),
        "o": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    transposed=("q", "k", "v", "o", "up", "down"),
    unused=r"\.attn\.(masked_)?bias$",  # the causal mask
)
FAMILY = Family("GPT2", describe, DEFAULTS, (NAMES,))
