"""T5, Flan-T5, mT5 and mT0: an encoder, cross-attention, and a learned bias for each distance in place of positions."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import Names
from tgi_backends.specs.model import EncoderSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Task
from tgi_backends.specs.positions import RelativeBuckets

_MLPS = {name: MlpSpec(0, name, gated=False) for name in ("relu", "gelu", "silu")}
_MLPS |= {f"gated-{name}": MlpSpec(0, name) for name in ("relu", "silu")} | {"gated-gelu": MlpSpec(0, "gelu_tanh")}


def describe(config: Config) -> ModelSpec:
    is_multilingual = config.word("model_type") == "mt5"
    mlp = _mlp(config, "gated-gelu" if is_multilingual else "relu")
    norm = NormSpec(config.number("layer_norm_epsilon", 1e-6))
    count = config.integer("relative_attention_num_buckets", 32, least=4)
    distance = config.integer("relative_attention_max_distance", 128, least=count // 2 + 1, most=1 << 16)
    buckets = RelativeBuckets(count, distance)
    causal = config.attention(positions=buckets, scale=1.0)
    encoding = LayerSpec(replace(causal, positions=replace(buckets, bidirectional=True)), mlp, norm)
    cross = replace(causal, positions=None, memory_size=config.hidden_size)
    tied = config.flag("tie_word_embeddings", not is_multilingual)
    is_scaled = config.flag("scale_decoder_outputs", tied and not is_multilingual)
    depth = config.integer("num_decoder_layers", len(config.layers), most=1024)
    start = config.integer("decoder_start_token_id", 0, least=0, most=config.size("vocab_size") - 1)
    return config.model(
        [LayerSpec(causal, mlp, norm, cross=cross)] * depth,
        encoder=EncoderSpec((encoding,) * len(config.layers), start),
        max_positions=2 * config.positions,  # the input and the output each have so many
        tied_head=tied,
        logit_scale=config.hidden_size**-0.5 if is_scaled else 1,
        overflows_float16=True,
    )


def _mlp(config: Config, usual: str) -> MlpSpec:
    """transformers derives two keys from `feed_forward_proj` and saves them, and then they win."""
    mlp = _MLPS[config.choice("feed_forward_proj", tuple(_MLPS)) or usual]
    activation = config.activation("dense_act_fn") if config.has("dense_act_fn") else mlp.activation
    return MlpSpec(config.size("d_ff"), activation, gated=config.flag("is_gated_act", mlp.gated))


def _names(stack: str, up: str, embed: str) -> Names:
    mlp = "layer.1" if stack == "encoder" else "layer.2"
    return Names(
        {
            "embed": embed,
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
        unused=rf"^(?!{embed})(en|de)coder\.embed_tokens\.|EncDecAttention\.relative_attention_bias",
    )


# The embedding has three names, and a converter to safetensors may keep any.
SPELLINGS = tuple(
    replace(_names("decoder", up, embed), encoder=_names("encoder", up, embed))
    for embed in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
    for up in ("wi_1", "wi")
)
KEYS = {
    "d_model": "hidden_size",
    "d_kv": "head_dim",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
}
ALIASES = ("mt5", "MT5ForConditionalGeneration")
TASKS: dict[str, Task] = {"ForConditionalGeneration": "generate", "WithLMHeadModel": "generate"}
FAMILY = Family("T5", describe, {"n_positions": 512, "head_dim": 64}, SPELLINGS, KEYS, ALIASES, TASKS)
