"""GPT-J: attention and the MLP in parallel on one norm, and neighbouring channels rotated together."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GPT
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    rope = config.rope(config.integer("rotary_dim", config.head_dim), interleaved=True)
    attention = config.attention(positions=rope, kv_heads=config.heads)
    mlp = config.plain_mlp("n_inner", "activation_function")
    return config.model(LayerSpec(attention, mlp, config.layer_norm(), parallel=True, one_norm=True), head_biased=True)


DEFAULTS = {"n_positions": 2048, "rotary_dim": 64, "activation_function": "gelu_new"}
NAMES = GPT.but(q="attn.q_proj", k="attn.k_proj", v="attn.v_proj", o="attn.out_proj", up="mlp.fc_in", down="mlp.fc_out")
FAMILY = Family("GPTJ", describe, DEFAULTS, (NAMES,))
