"""Mixtral: every layer is sparse, and the chosen experts' weights sum to one."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA, MIXTRAL, STACKED_EXPERTS
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    moe = config.required_experts(normalise_top_k=True)
    return config.model(config.windowed_layers(LayerSpec(config.attention(), moe, config.rms_norm())))


DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
FAMILY = Family("Mixtral", describe, DEFAULTS, (MIXTRAL, LLAMA.but(**STACKED_EXPERTS), LLAMA))
