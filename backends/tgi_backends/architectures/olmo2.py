"""OLMo 2: norms on each block's output, not its input, and on all query and all key heads together."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GEMMA2
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    norm = config.rms_norm()
    attention = config.attention(qk_norm=norm, qk_norm_over="all heads", biased=config.attention_biases())
    return config.model(LayerSpec(attention, config.mlp(), norm, "output"))


FAMILY = Family("Olmo2", describe, {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}, (GEMMA2,))
