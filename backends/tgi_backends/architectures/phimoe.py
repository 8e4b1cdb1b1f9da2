"""Phi-3.5-MoE: LayerNorm, and two experts that the SparseMixer rule picks."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import LLAMA, MIXTRAL, STACKED_EXPERTS
from tgi_backends.common.errors import Inexpressible
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    rope = config.rope()
    if rope.scaling != "default":
        given = config.section(config.first_of("rope_scaling", "rope_parameters"))
        rope = replace(rope, attention_factor=given.number("short_mscale"))
        if given.number("long_mscale") != rope.attention_factor:
            given.refuse("long_mscale", "our rotation has one magnitude for all lengths", Inexpressible)
    config.require(num_experts_per_tok=2)
    moe = config.required_experts(scoring="sparsemixer", jitter=config.number("router_jitter_noise", 0.01, above=-1))
    attention = config.attention(positions=rope, biased=config.attention_biases())
    layer = LayerSpec(attention, moe, config.rms_norm(centred=True, biased=True))
    return config.model(config.windowed_layers(layer), head_biased=config.flag("lm_head_bias"))


DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
}
FAMILY = Family("Phimoe", describe, DEFAULTS, (MIXTRAL, LLAMA.but(**STACKED_EXPERTS | {"router": "mlp.router"})))
