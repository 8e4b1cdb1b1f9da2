"""BLOOM: ALiBi, and a norm after the embedding."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import MEGATRON
from tgi_backends.specs.model import LayerSpec, MlpSpec, ModelSpec
from tgi_backends.specs.positions import Alibi


def describe(config: Config) -> ModelSpec:
    config.require(apply_residual_connection_post_layernorm=False)
    attention, norm = config.attention(positions=Alibi(), kv_heads=config.heads, biased="qkvo"), config.layer_norm()
    mlp = MlpSpec(4 * config.hidden_size, "gelu_tanh", gated=False, biased=True)
    return config.model(LayerSpec(attention, mlp, norm), embedding_norm=norm)


DEFAULTS = {"max_position_embeddings": 2048, "tie_word_embeddings": True}
NAMES = MEGATRON.but(embed_norm="transformer.word_embeddings_layernorm")
# Some published configs name the class without a head, since the head is tied.
FAMILY = Family("Bloom", describe, DEFAULTS, (NAMES,), {"seq_length": "max_position_embeddings"}, ("BloomModel",))
