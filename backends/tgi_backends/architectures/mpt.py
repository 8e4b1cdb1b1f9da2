"""MPT: ALiBi, and usually no bias. Where transformers ignores a key, this follows the authors' code."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import MOSAIC_KEYS, Family
from tgi_backends.architectures.parts.names import GPT
from tgi_backends.common.errors import Inexpressible
from tgi_backends.specs.model import LayerSpec, MlpSpec, ModelSpec
from tgi_backends.specs.positions import Alibi, Learned


def describe(config: Config) -> ModelSpec:
    config.require(prefix_lm=False, qk_ln=False, qk_gn=False, rope=False, sliding_window_size=-1, ffn_type="mptmlp")
    config.require(ffn_act_fn={"name": "gelu", "approximate": "none"}, block_overrides=None)
    if "rms" in config.word("norm_type"):
        config.refuse("norm_type", "our mpt has only LayerNorm", Inexpressible)
    biased = not config.flag("no_bias", True)
    learned = Learned(config.positions) if config.flag("learned_pos_emb", True) else None
    kv_heads = {"multiquery_attention": 1, "grouped_query_attention": None}.get(config.word("attn_type"), config.heads)
    attention = config.attention(
        positions=Alibi(config.number("alibi_bias_max", 8)) if config.flag("alibi", True) else learned,
        kv_heads=kv_heads,
        scale=config.number("softmax_scale", config.head_dim**-0.5),
        clip=config.number("clip_qkv", 0, above=-1) or None,
        biased="qkvo" * biased,
    )
    size = config.integer("ffn_hidden_size", int(config.number("expansion_ratio", 4) * config.hidden_size))
    mlp = MlpSpec(size, "gelu", gated=False, biased=biased)
    by_width = config.word("logit_scale") == "inv_sqrt_d_model"
    logit_scale = config.hidden_size**-0.5 if by_width else config.number("logit_scale", 1)
    return config.model(LayerSpec(attention, mlp, config.layer_norm(biased)), logit_scale=logit_scale)


_NESTED = "alibi alibi_bias_max attn_type clip_qkv prefix_lm qk_gn qk_ln rope sliding_window_size softmax_scale"
KEYS = {
    **MOSAIC_KEYS,
    **{f"attn_config.{key}": key for key in _NESTED.split()},
    **{f"ffn_config.{key}": key for key in ("ffn_act_fn", "ffn_hidden_size", "ffn_type")},
    "attn_config.attn_logit_softcapping": "attn_logit_softcapping",
    "norm_eps": "layer_norm_epsilon",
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
