"""Mixtral: every layer is sparse, and the chosen experts' weights sum to one."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA, STACKED_EXPERTS
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    moe = config.experts(normalise_top_k=True)
    if moe is None:
        config.refuse("num_local_experts", "set it to at least 1")
    return config.model(config.windowed_layers(LayerSpec(config.attention(), moe, config.rms_norm())))


DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
NAMES = LLAMA.but(
    router="block_sparse_moe.gate",
    experts_gate="block_sparse_moe.experts.{}.w1",
    experts_up="block_sparse_moe.experts.{}.w3",
    experts_down="block_sparse_moe.experts.{}.w2",
)
FAMILY = Family("Mixtral", describe, DEFAULTS, (NAMES, LLAMA.but(**STACKED_EXPERTS), LLAMA))
