"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GEMMA2
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        soft_cap=config.optional_number("attn_logit_softcapping"),
        biased=config.attention_biases(),
    )
    layer = LayerSpec(attention, config.mlp(activation_key="hidden_activation"), config.rms_norm(offset=1), "both")
    return config.model(
        config.windowed_layers(layer, lambda index: index % 2 == 0),
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.optional_number("final_logit_softcapping"),
        overflows_float16=True,
    )


DEFAULTS = {
    "max_position_embeddings": 8192,
    "head_dim": 256,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
    "tie_word_embeddings": True,
}
FAMILY = Family("Gemma2", describe, DEFAULTS, (GEMMA2,))
