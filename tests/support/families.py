"""A tiny model of each family, with its options switched on: its `model_type`, and what its config sets."""

from tests.support.tiny_models import ABSENT, SIZES


def rope(kind, positions=256, **parameters):
    return {
        "max_position_embeddings": positions,
        "rope_parameters": {"rope_type": kind, "rope_theta": 500, **parameters},
    }


ORIGINAL = {"original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28, "intermediate_size": 100}
MULTI_HEAD = {"num_key_value_heads": 6}
GEMMA3 = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 5,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50},
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500},
    },
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
LLAMA4 = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "intermediate_size": 28,
    "intermediate_size_mlp": 101,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 16,
    "floor_scale": 8,
    "attn_scale": 0.5,
}
DEEPSEEK = {
    "kv_lora_rank": 40,
    "q_lora_rank": 36,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "head_dim": ABSENT,
    "attention_bias": True,
    "rms_norm_eps": 0.01,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 28,
    "routed_scaling_factor": 1.7,
    **MULTI_HEAD,
    **rope("yarn", factor=8.0, mscale=1.4, mscale_all_dim=0.7, **ORIGINAL),
}
MODELS = {
    "multi-head": ("llama", MULTI_HEAD),
    "one KV head, wide heads": ("llama", {"num_key_value_heads": 1, "head_dim": 40}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "linear": ("llama", rope("linear", factor=3.0)),
    "dynamic": ("llama", rope("dynamic", positions=32, factor=4.0)),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn": ("llama", rope("yarn", factor=8.0, **ORIGINAL)),
    "yarn with options": (
        "llama",
        rope("yarn", factor=8.0, beta_fast=4, truncate=False, attention_factor=1.3, **ORIGINAL),
    ),
    "longrope": ("llama", rope("longrope", short_factor=[1.1] * 6, long_factor=[1, 2, 3, 4, 5, 6], **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 100}),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2-moe": ("qwen2_moe", {**EXPERTS, "shared_expert_intermediate_size": 37, "mlp_only_layers": [0]}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "gpt2": ("gpt2", {"num_key_value_heads": 6, "n_inner": 101, "scale_attn_by_inverse_layer_idx": True}),
    "gpt2, unscaled": ("gpt2", {"num_key_value_heads": 6, "scale_attn_weights": False, "activation_function": "gelu"}),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 9,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
            "query_pre_attn_scalar": 5,
        },
    ),
    "gemma": ("gemma", {"hidden_act": "gelu", "attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 4.0}),
    "gemma3 with vision": (
        "gemma3",
        {"text_config": SIZES | GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 1},
    ),
    "phi": ("phi", {"partial_rotary_factor": 0.5}),
    "phi3": (
        "phi3",
        {
            "sliding_window": 20,
            "original_max_position_embeddings": 40,
            **rope("longrope", partial_rotary_factor=0.5, short_factor=[1.1] * 3, long_factor=[1, 3, 5]),
        },
    ),
    "phimoe": (
        "phimoe",
        {
            "num_local_experts": 5,
            "intermediate_size": 28,
            "router_jitter_noise": 0.2,
            "attention_bias": True,
            "lm_head_bias": True,
            "sliding_window": 20,
            # Transformers never turns to `long_factor`, so these prompts stay below the original length.
            **rope(
                "longrope",
                short_factor=[1.5] * 6,
                long_factor=[3] * 6,
                short_mscale=1.3,
                long_mscale=1.3,
                original_max_position_embeddings=128,
            ),
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.4,
            "logits_scaling": 0.7,
            "mlp_bias": True,
        },
    ),
    "cohere": ("cohere", {"use_qk_norm": True, "logit_scale": 0.6}),
    "starcoder2": ("starcoder2", {"sliding_window": 9, "norm_epsilon": 0.01}),
    "starcoder": ("gpt_bigcode", {"n_inner": 101}),
    "starcoder, multi-head": ("gpt_bigcode", {"multi_query": False}),
    "gpt-j": ("gptj", {"rotary_dim": 8, "n_inner": 101, **MULTI_HEAD}),
    "gpt-neox": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500, **MULTI_HEAD}),
    "gpt-neox, sequential": ("gpt_neox", {"rotary_pct": 1.0, "use_parallel_residual": False, "attention_bias": False}),
    "falcon 7B": ("falcon", {"head_dim": ABSENT}),
    "falcon 40B": ("falcon", {"head_dim": ABSENT, "new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}),
    "falcon 11B": (
        "falcon",
        {
            "head_dim": ABSENT,
            "new_decoder_architecture": True,
            "num_kv_heads": 3,
            "num_ln_in_parallel_attn": 1,
            "ffn_hidden_size": 101,
        },
    ),
    # Transformers rounds ALiBi's terms to bfloat16, which leaves those of four heads as they are.
    "falcon-rw": (
        "falcon",
        {
            "head_dim": ABSENT,
            "num_attention_heads": 4,
            "alibi": True,
            "multi_query": False,
            "parallel_attn": False,
            "bias": True,
        },
    ),
    "bloom": ("bloom", MULTI_HEAD),
    "mpt": ("mpt", {"attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.4}, "num_key_value_heads": ABSENT}),
    "opt": ("opt", {"ffn_dim": 101, **MULTI_HEAD}),
    "galactica": (
        "opt",
        {
            "ffn_dim": 101,
            "activation_function": "gelu",
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
            **MULTI_HEAD,
        },
    ),
    "dbrx": (
        "dbrx",
        {
            "d_model": 72,
            "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500},
            "ffn_config": {"ffn_hidden_size": 28, "moe_num_experts": 5, "moe_top_k": 2},
            **rope("default"),
        },
    ),
    "llama4": ("llama4_text", LLAMA4),
    "gpt-oss": (
        "gpt_oss",
        {
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "intermediate_size": 28,
            "sliding_window": 9,
            "swiglu_limit": 1.0,
        },
    ),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    "deepseek-v2": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "mlp_bias": True},
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "deepseek-v3, rotating halves": ("deepseek_v3", DEEPSEEK | {"rope_interleave": False, "norm_topk_prob": False}),
}
# Those that add nothing to another but an option that does not depend on the shards, the weights' format or adapters.
VARIANTS = [
    *(name for name, (kind, _) in MODELS.items() if kind == "llama" and name != "biases"),
    "qwen2 with a window",
    "gpt2, unscaled",
    "gpt-neox, sequential",
    "falcon 11B",
    "deepseek-v3, rotating halves",
]
FAMILIES = [name for name in MODELS if name not in VARIANTS]
