"""Phi 1 to 2: attention and the MLP in parallel on one norm, part of each head rotated, and biases everywhere."""

from tgi_backends.architectures.parts.config import Config
from tgi_backends.architectures.parts.family import Family
from tgi_backends.architectures.parts.names import GPT, LLAMA
from tgi_backends.specs.model import LayerSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    config.require(num_local_experts=None, img_processor=None)  # models that borrowed `phi-msft`
    rope = config.rope(config.integer("rotary_dim", config.rotary_dims()))
    attention = config.attention(positions=rope, biased="qkvo")
    layer = LayerSpec(
        attention, config.plain_mlp("intermediate_size"), config.layer_norm(), parallel=True, one_norm=True
    )
    return config.model(layer, head_biased=True)


DEFAULTS = {"max_position_embeddings": 2048, "partial_rotary_factor": 0.5, "hidden_act": "gelu_new"}
NAMES = LLAMA.but(norm="model.final_layernorm", o="self_attn.dense", up="mlp.fc1", down="mlp.fc2")
# The keys and names of the authors' own code, whose `model_type` was `phi-msft`.
KEYS = {"n_inner": "intermediate_size", "n_head_kv": "num_key_value_heads", "activation_function": "hidden_act"}
MSFT = GPT.but(
    embed="transformer.embd.wte",
    norm="lm_head.ln",
    head="lm_head.linear",
    attention_norm="ln",
    **dict.fromkeys("qkv", "mixer.Wqkv"),
    o="mixer.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)
FAMILY = Family("Phi", describe, DEFAULTS, (NAMES, MSFT), KEYS, ("phi-msft",))
