"""MPT: ALiBi, and usually no bias. Where transformers ignores a key, this follows the authors' code."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import MOSAIC_KEYS, Family
from tgi_backends.architectures.parts.names import GPT
from tgi_backends.common.errors import Inexpressible
from tgi_backends.specs.model import LayerSpec, MlpSpec, ModelSpec
from tgi_backends.specs.positions import Alibi, Learned


def describe(config: Config) -> ModelSpec:
    config.require(prefix_lm=False, qk_ln=False, qk_gn=False, rope=False, sliding_window_size=-1, ffn_type="mptmlp")
    if "rms" in config.word("norm_type"):
        config.refuse("norm_type", "our mpt has only LayerNorm", Inexpressible)
    biased = not config.flag("no_bias", True)
    is_alibi = config.flag("alibi", True)
    attention = config.attention(
        positions=Alibi(config.number("alibi_bias_max", 8)) if is_alibi else Learned(config.positions),
        kv_heads=1 if config.word("attn_type") == "multiquery_attention" else None,
        scale=config.number("softmax_scale", config.head_dim**-0.5),
        clip=config.optional_number("clip_qkv"),
        biased="qkvo" * biased,
    )
    mlp = MlpSpec(int(config.number("expansion_ratio", 4) * config.hidden_size), "gelu", gated=False, biased=biased)
    by_width = config.word("logit_scale") == "inv_sqrt_d_model"
    logit_scale = config.hidden_size**-0.5 if by_width else config.number("logit_scale", 1)
    return config.model(LayerSpec(attention, mlp, config.layer_norm(biased)), logit_scale=logit_scale)


_NESTED = "alibi alibi_bias_max attn_type clip_qkv prefix_lm qk_gn qk_ln rope sliding_window_size softmax_scale"
KEYS = {
    **MOSAIC_KEYS,
    **{f"attn_config.{key}": key for key in _NESTED.split()},
    "ffn_config.ffn_type": "ffn_type",
}
NAMES = GPT.but(
    layers="transformer.blocks",
    norm="transformer.norm_f",
    attention_norm="norm_1",
    **dict.fromkeys("qkv", "attn.Wqkv"),
    o="attn.out_proj",
    mlp_norm="norm_2",
    up="ffn.up_proj",
    down="ffn.down_proj",
)
FAMILY = Family("Mpt", describe, {"max_position_embeddings": 2048, "tie_word_embeddings": True}, (NAMES,), KEYS)
