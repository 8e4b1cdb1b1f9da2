"""Gemma: a scaled embedding, and norms whose weights are stored less one."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    mlp = config.mlp(activation_key=config.first_of("hidden_activation", "hidden_act"))
    if mlp.activation == "gelu" and not config.has("hidden_activation"):  # what the first configs say, but do not mean
        mlp = replace(mlp, activation="gelu_tanh")
    layer = LayerSpec(config.attention(biased=config.attention_biases()), mlp, config.rms_norm(offset=1))
    return config.model(layer, embedding_scale=config.hidden_size**0.5, overflows_float16=True)


DEFAULTS = {
    "max_position_embeddings": 8192,
    "head_dim": 256,
    "num_key_value_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
FAMILY = Family("Gemma", describe, DEFAULTS)
