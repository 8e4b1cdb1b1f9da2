"""StarCoder 2: RoPE and a window, with LayerNorm, biases and a plain MLP."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    config.require(mlp_type="default", norm_type="layer_norm")
    biased = config.flag("use_bias", True)
    attention, mlp = config.attention(biased="qkvo" * biased), config.plain_mlp("intermediate_size", biased=biased)
    return config.model(config.windowed_layers(LayerSpec(attention, mlp, config.layer_norm())))


DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
NAMES = LLAMA.but(up="mlp.c_fc", down="mlp.c_proj")
FAMILY = Family("Starcoder2", describe, DEFAULTS, (NAMES,), {"norm_epsilon": "layer_norm_epsilon"})
