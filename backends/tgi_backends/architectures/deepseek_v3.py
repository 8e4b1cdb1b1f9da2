"""DeepSeek V3 and R1: latent attention, and experts that are picked by sigmoid scores with a learned correction."""

from tgi_backends.architectures.parts import deepseek
from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    attention = deepseek.latent_attention(config, config.flag("rope_interleave"))
    dense = LayerSpec(attention, config.mlp(), config.rms_norm())
    unused = config.integer(config.first_of("num_nextn_predict_layers", "num_mtp_layers"), 0, least=0)
    return config.model(deepseek.decoder_layers(config, dense, deepseek.routed_experts(config)), unused_layers=unused)


DEFAULTS = deepseek.SHARED_DEFAULTS | {
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
FAMILY = Family("DeepseekV3", describe, DEFAULTS, deepseek.SPELLINGS, deepseek.KEYS)
