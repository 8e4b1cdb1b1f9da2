"""OPT and Galactica: learned positions that start at row 2. OPT-350M, which norms after each block, is left out."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Learned


def describe(config: Config) -> ModelSpec:
    config.require(do_layer_norm_before=True, _remove_final_layer_norm=False, word_embed_proj_dim=config.hidden_size)
    biased = config.flag("enable_bias", True)
    attention = config.attention(
        positions=Learned(config.positions + 2, 2), kv_heads=config.heads, biased="qkvo" * biased
    )
    norm = config.layer_norm(weighted=config.flag("layer_norm_elementwise_affine", True))
    return config.model(LayerSpec(attention, config.plain_mlp("ffn_dim", "activation_function", biased), norm))


DEFAULTS = {"max_position_embeddings": 2048, "activation_function": "relu", "tie_word_embeddings": True}
NAMES = LLAMA.but(
    embed="model.decoder.embed_tokens",
    positions_embed="model.decoder.embed_positions",
    layers="model.decoder.layers",
    norm="model.decoder.final_layer_norm",
    attention_norm="self_attn_layer_norm",
    o="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up="fc1",
    down="fc2",
)
FAMILY = Family("OPT", describe, DEFAULTS, (NAMES,))
