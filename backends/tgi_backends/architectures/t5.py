"""T5, Flan-T5, mT5 and mT0: an encoder, cross-attention, and a learned bias for each distance in place of positions."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import Names
from tgi_backends.specs.model import EncoderSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec
from tgi_backends.specs.positions import RelativeBuckets

_MLPS = {"relu": MlpSpec(0, "relu", gated=False), "gelu": MlpSpec(0, "gelu", gated=False)}
_MLPS |= {f"gated-{name}": MlpSpec(0, name) for name in ("relu", "silu")} | {"gated-gelu": MlpSpec(0, "gelu_tanh")}


def describe(config: Config) -> ModelSpec:
    is_multilingual = config.word("model_type") == "mt5"
    kind = config.choice("feed_forward_proj", tuple(_MLPS)) or ("gated-gelu" if is_multilingual else "relu")
    mlp, norm = replace(_MLPS[kind], size=config.size("d_ff")), NormSpec(config.number("layer_norm_epsilon", 1e-6))
    buckets = RelativeBuckets(
        config.integer("relative_attention_num_buckets", 32), config.integer("relative_attention_max_distance", 128)
    )
    causal = config.attention(positions=buckets, scale=1.0)
    encoding = LayerSpec(replace(causal, positions=replace(buckets, bidirectional=True)), mlp, norm)
    cross = replace(causal, positions=None, memory_size=config.hidden_size)
    tied = config.flag("tie_word_embeddings", not is_multilingual)
    return config.model(
        [LayerSpec(causal, mlp, norm, cross=cross)] * config.integer("num_decoder_layers", len(config.layers)),
        encoder=EncoderSpec((encoding,) * len(config.layers), config.integer("decoder_start_token_id", 0, least=0)),
        max_positions=2 * config.positions,  # the input and the output each have so many
        tied_head=tied,
        logit_scale=config.hidden_size**-0.5
        if config.flag("scale_decoder_outputs", tied and not is_multilingual)
        else 1,
        overflows_float16=True,
    )


def _names(stack: str, up: str) -> Names:
    mlp = "layer.1" if stack == "encoder" else "layer.2"
    return Names(
        {
            "embed": "shared",
            "layers": f"{stack}.block",
            "norm": f"{stack}.final_layer_norm",
            "head": "lm_head",
            "relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
            "attention_norm": "layer.0.layer_norm",
            **{role: f"layer.0.SelfAttention.{role}" for role in "qkvo"},
            "cross_norm": "layer.1.layer_norm",
            **{f"cross_{role}": f"layer.1.EncDecAttention.{role}" for role in "qkvo"},
            "mlp_norm": f"{mlp}.layer_norm",
            **{role: f"{mlp}.DenseReluDense.{name}" for role, name in (("gate", "wi_0"), ("up", up), ("down", "wo"))},
        },
        unused=r"^(en|de)coder\.embed_tokens\.|EncDecAttention\.relative_attention_bias",
    )


SPELLINGS = tuple(replace(_names("decoder", up), encoder=_names("encoder", up)) for up in ("wi_1", "wi"))
KEYS = {
    "d_model": "hidden_size",
    "d_kv": "head_dim",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
}
ALIASES = ("mt5", "T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration")
FAMILY = Family("T5", describe, {"n_positions": 512, "head_dim": 64}, SPELLINGS, KEYS, ALIASES)
