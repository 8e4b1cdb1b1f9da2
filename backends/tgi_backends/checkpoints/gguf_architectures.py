"""What each of llama.cpp's architectures means in the keys of a `config.json`.

A GGUF file leaves out what llama.cpp knows from the architecture's name or guesses from the number of layers.
"""

from collections.abc import Callable
from typing import Any

from tgi_backends.common.settings import Settings

Values = dict[str, Any]

# From a key of `config.json` to GGUF's, which follows the architecture's name and a dot.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "vocab_size": "vocab_size",
    "is_causal": "attention.causal",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_BAICHUAN_13B_LAYERS = 40
_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62
_MOST_LAYERS = 1024


def _dense(model_type: str) -> Callable[[Settings], Values]:
    return lambda _: {"model_type": model_type}


def _llama(own: Settings) -> Values:
    """Mistral's and Mixtral's files also say `llama`."""
    if not own.integer("expert_count", 0, least=0):
        return {"model_type": "llama"}
    return {"model_type": "mixtral", "num_experts_per_tok": own.integer("expert_used_count")}


def _baichuan(own: Settings) -> Values:
    """13B's ALiBi shows in a config by how it spells its length."""
    if own.integer("block_count") != _BAICHUAN_13B_LAYERS:
        return {"model_type": "baichuan"}
    length = own.integer("context_length")
    return {"model_type": "baichuan", "max_position_embeddings": None, "model_max_length": length}


def _experts(own: Settings) -> Values:
    per_token = own.integer("expert_used_count")
    usual = own.integer("feed_forward_length") // per_token
    return {
        "num_experts": own.integer("expert_count"),
        "moe_intermediate_size": own.integer("expert_feed_forward_length", usual),
    }


def _qwen2_moe(own: Settings) -> Values:
    shared = own.integer(own.first_of("expert_shared_feed_forward_length", "feed_forward_length"))
    return _experts(own) | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": shared}


def _qwen3_moe(own: Settings) -> Values:
    return _experts(own) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _window(own: Settings, usual: int = 0) -> int | None:
    return own.integer("attention.sliding_window", usual, least=0) or None


def _later_gemma(own: Settings, layers_of_27b: int, window: int | None, period: int) -> Values:
    """The last layer of each period has no window, unless the file lists those that do."""
    layers, key = own.integer("block_count", most=_MOST_LAYERS), "attention.sliding_window_pattern"
    slides = own.values.get(key)
    if not isinstance(slides, list):
        slides = [(layer + 1) % own.integer(key, period) for layer in range(layers)]
    elif len(slides) != layers:
        own.refuse(key, f"it must have one entry for each of the {layers} layers")
    width = own.integer("embedding_length") // own.integer("attention.head_count")
    return {
        "query_pre_attn_scalar": width if layers == layers_of_27b else own.integer("attention.key_length", width),
        "sliding_window": window,
        "layer_types": ["sliding_attention" if slide and window else "full_attention" for slide in slides],
    }


def _gemma2(own: Settings) -> Values:
    return _later_gemma(own, _GEMMA2_27B_LAYERS, _window(own, 4096), 2) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": own.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": own.number("final_logit_softcapping", 30),
    }


def _gemma3(own: Settings) -> Values:
    return _later_gemma(own, _GEMMA3_27B_LAYERS, _window(own), 6) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": own.number("rope.freq_base_swa", 10000, above=1),
        "final_logit_softcapping": own.number("final_logit_softcapping", 0, above=-1) or None,
    }


def _phi3(own: Settings) -> Values:
    head_dim = own.integer(
        "attention.key_length", own.integer("embedding_length") // own.integer("attention.head_count")
    )
    rotated = own.integer("rope.dimension_count", head_dim, most=head_dim)
    return {"model_type": "phi3", "sliding_window": _window(own), "partial_rotary_factor": rotated / (head_dim or 1)}


# Each takes the architecture's own keys, and gives what `KEYS` does not.
ARCHITECTURES: dict[str, Callable[[Settings], Values]] = {
    "baichuan": _baichuan,
    "gemma": _dense("gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _dense("qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": _dense("qwen3"),
    "qwen3moe": _qwen3_moe,
}
