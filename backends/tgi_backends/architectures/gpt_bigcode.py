"""StarCoder and SantaCoder: GPT-2's layers with one KV head."""

from dataclasses import replace

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GPT
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Learned


def describe(config: Config) -> ModelSpec:
    config.require(add_cross_attention=False, scale_attn_by_inverse_layer_idx=False, attention_head_type="multiquery")
    attention = config.attention(
        positions=Learned(config.positions),
        kv_heads=1 if config.flag("multi_query", True) else config.heads,
        scale=config.head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0,
        biased="qkvo",
    )
    return config.model(LayerSpec(attention, config.plain_mlp("n_inner", "activation_function"), config.layer_norm()))


DEFAULTS = {"n_positions": 1024, "activation_function": "gelu_pytorch_tanh", "tie_word_embeddings": True}
NAMES = replace(GPT, interleaved=("q", "k", "v"))
# SantaCoder's own repository has the `model_type` and the transposed matrices of GPT-2, and a class of its own.
SANTACODER = replace(GPT, transposed=("q", "k", "v", "o", "up", "down")).but(
    q="attn.q_attn", k="attn.kv_attn", v="attn.kv_attn"
)
FAMILY = Family("GPTBigCode", describe, DEFAULTS, (NAMES, SANTACODER), aliases=("GPT2LMHeadCustomModel",))
