"""Phi 1 to 2: attention and the MLP in parallel on one norm, part of each head rotated, and biases everywhere."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(positions=config.rope(config.rotary_dims()), biased="qkvo")
    layer = LayerSpec(
        attention, config.plain_mlp("intermediate_size"), config.layer_norm(), parallel=True, one_norm=True
    )
    return config.model(layer, head_biased=True)


DEFAULTS = {"max_position_embeddings": 2048, "partial_rotary_factor": 0.5, "hidden_act": "gelu_new"}
NAMES = LLAMA.but(norm="model.final_layernorm", o="self_attn.dense", up="mlp.fc1", down="mlp.fc2")
FAMILY = Family("Phi", describe, DEFAULTS, (NAMES,))
