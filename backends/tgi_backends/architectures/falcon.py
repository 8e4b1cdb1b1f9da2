"""Falcon: one KV head and one norm at 7B, groups of heads and two norms at 40B, and ALiBi in Falcon-RW."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import MEGATRON
from tgi_backends.specs.model import LayerSpec, ModelSpec
from tgi_backends.specs.positions import Alibi


def describe(config: Config) -> ModelSpec:
    config.require(apply_residual_connection_post_layernorm=False)
    # The 40B's first config has neither `new_decoder_architecture` nor this `model_type`.
    is_new = config.flag("new_decoder_architecture", config.has("n_head_kv"))
    if is_new:
        kv_heads = config.integer("num_key_value_heads", config.heads)
    else:
        kv_heads = 1 if config.flag("multi_query", True) else config.heads
    biased = config.flag("bias")
    # Unlike other models, it scales ALiBi's terms along with the scores.
    positions = Alibi(scale=config.head_dim**-0.5) if config.flag("alibi") else config.rope()
    attention = config.attention(positions=positions, kv_heads=kv_heads, biased="qkvo" * biased)
    mlp = config.plain_mlp("ffn_hidden_size", "activation", biased)
    parallel = config.flag("parallel_attn", True)
    one_norm = parallel and not (is_new and config.integer("num_ln_in_parallel_attn", 2) == 2)
    return config.model(LayerSpec(attention, mlp, config.layer_norm(), parallel=parallel, one_norm=one_norm))


DEFAULTS = {"max_position_embeddings": 2048, "activation": "gelu", "tie_word_embeddings": True}
KEYS = {"num_kv_heads": "num_key_value_heads", "n_head_kv": "num_key_value_heads"}
SPELLINGS = (MEGATRON, MEGATRON.but(attention_norm="ln_attn", mlp_norm="ln_mlp"))
FAMILY = Family("Falcon", describe, DEFAULTS, SPELLINGS, KEYS, ("RefinedWeb", "RefinedWebModel", "RWForCausalLM"))
