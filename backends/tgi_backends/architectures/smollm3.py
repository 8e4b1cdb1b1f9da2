"""SmolLM3: every fourth layer has no positions."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention, rotated = config.attention(biased=config.attention_biases()), config.rotated_layers()
    layers = [LayerSpec(attention, config.mlp(biased=config.flag("mlp_bias")), config.rms_norm())] * len(rotated)
    if config.flag("use_sliding_window"):
        layers = config.windowed_layers(layers[0], lambda index: not rotated[index])
    return config.model(
        layers[index] if rotated[index] else layers[index].with_attention(positions=None) for index in config.layers
    )


DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
FAMILY = Family("SmolLM3", describe, DEFAULTS)
