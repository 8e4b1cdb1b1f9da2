"""Gemma 3: normalised query and key heads, and five windowed layers in six, with a rotation of their own."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GEMMA2
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    by_type, norm = config.section("rope_parameters").values, config.rms_norm(offset=1)
    local_theta = config.number("rope_local_base_freq", 1e4)
    local = config.rope(rope_parameters=by_type.get("sliding_attention"), rope_scaling=None, rope_theta=local_theta)
    attention = config.attention(
        positions=config.rope(rope_parameters=by_type.get("full_attention")),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        qk_norm=norm,
        biased=config.attention_biases(),
    )
    layer = LayerSpec(attention, config.mlp(activation_key="hidden_activation"), norm, "both")
    period = config.integer(config.first_of("sliding_window_pattern", "_sliding_window_pattern"), 6)
    layers = config.windowed_layers(layer, lambda index: (index + 1) % period > 0)
    return config.model(
        (each.with_attention(positions=local) if each.attention.window else each for each in layers),
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.optional_number("final_logit_softcapping"),
        overflows_float16=True,
    )


# The published vision checkpoints leave out every key that has its default.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
ALIASES = ("gemma3", "Gemma3ForConditionalGeneration")
FAMILY = Family("Gemma3", describe, DEFAULTS, (GEMMA2, *GEMMA2.inside_vision_model()), aliases=ALIASES)
