"""Phi-3 and Phi-4: stacked projections, and perhaps a window or only part of each head rotated."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = config.attention(positions=config.rope(config.rotary_dims()))
    return config.model(config.windowed_layers(LayerSpec(attention, config.mlp(), config.rms_norm())))


DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
NAMES = LLAMA.but(**dict.fromkeys("qkv", "self_attn.qkv_proj"), gate="mlp.gate_up_proj", up="mlp.gate_up_proj")
FAMILY = Family("Phi3", describe, DEFAULTS, (NAMES,))
