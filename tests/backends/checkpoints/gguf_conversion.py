"""Converting a model to GGUF as llama.cpp does, with the gguf package's own names for tensors and keys."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import Keys
from sentencepiece.sentencepiece_model_pb2 import ModelProto

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_KEYS = {
    "num_hidden_layers": Keys.LLM.BLOCK_COUNT,
    "max_position_embeddings": Keys.LLM.CONTEXT_LENGTH,
    "model_max_length": Keys.LLM.CONTEXT_LENGTH,
    "hidden_size": Keys.LLM.EMBEDDING_LENGTH,
    "intermediate_size": Keys.LLM.FEED_FORWARD_LENGTH,
    "num_attention_heads": Keys.Attention.HEAD_COUNT,
    "num_key_value_heads": Keys.Attention.HEAD_COUNT_KV,
    "head_dim": Keys.Attention.KEY_LENGTH,
    "rms_norm_eps": Keys.Attention.LAYERNORM_RMS_EPS,
    "sliding_window": Keys.Attention.SLIDING_WINDOW,
    "num_experts": Keys.LLM.EXPERT_COUNT,
    "num_local_experts": Keys.LLM.EXPERT_COUNT,
    "num_experts_per_tok": Keys.LLM.EXPERT_USED_COUNT,
    "moe_intermediate_size": Keys.LLM.EXPERT_FEED_FORWARD_LENGTH,
    "shared_expert_intermediate_size": Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH,
    "attn_logit_softcapping": Keys.LLM.ATTN_LOGIT_SOFTCAPPING,
    "final_logit_softcapping": Keys.LLM.FINAL_LOGIT_SOFTCAPPING,
}


def converted_config(architecture, config):
    values = {name: config[key] for key, name in _KEYS.items() if key in config}
    ropes = config.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    values[Keys.Rope.FREQ_BASE] = rope.get("rope_theta")
    values[Keys.Rope.FREQ_BASE_SWA] = ropes.get("sliding_attention", {}).get("rope_theta")
    values[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope.get("original_max_position_embeddings")
    values[Keys.Rope.SCALING_ATTN_FACTOR] = rope.get("attention_factor")
    if rope.get("rope_type") == "linear":
        values |= {Keys.Rope.SCALING_TYPE: "linear", Keys.Rope.SCALING_FACTOR: rope["factor"]}
    if "partial_rotary_factor" in rope:
        values[Keys.Rope.DIMENSION_COUNT] = int(rope["partial_rotary_factor"] * config["head_dim"])
    return {"general.architecture": architecture} | {key.format(arch=architecture): values[key] for key in values}


def converted_weights(architecture, config, state):
    """Float32 arrays by their names in the file. Experts are stacked."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config["num_hidden_layers"])
    arrays = {}
    for name, weight in _unpacked(state):
        if architecture in ("llama", "baichuan") and name.endswith(("q_proj.weight", "k_proj.weight")):
            head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            weight = weight.reshape(-1, 2, head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        if name.endswith("shared_expert_gate.weight"):
            weight = weight[0]
        if not name.endswith("inv_freq") and not (name == "lm_head.weight" and config["tie_word_embeddings"]):
            arrays[names.get_name(name, (".weight", ".bias"))] = weight
    for kind in ("short", "long"):
        if factors := (config.get("rope_parameters") or {}).get(f"{kind}_factor"):
            arrays[f"rope_factors_{kind}.weight"] = np.array(factors, np.float32)
    return arrays


def as_float32(arrays):
    return {name: (np.ascontiguousarray(array), Type.F32) for name, array in arrays.items()}


def converted_pieces(path, size):
    """The metadata for a `tokenizer.model`, padded to `size` tokens."""
    model = ModelProto.FromString(path.read_bytes())
    kinds = {int(gguf.TokenType.USER_DEFINED): int(gguf.TokenType.NORMAL)}
    pieces = [(piece.piece, piece.score, kinds.get(piece.type, piece.type)) for piece in model.pieces]
    pieces += [(f"[PAD{token}]", -1e4, int(gguf.TokenType.UNUSED)) for token in range(len(pieces), size)]
    keys = (Keys.Tokenizer.LIST, Keys.Tokenizer.SCORES, Keys.Tokenizer.TOKEN_TYPE)
    return {Keys.Tokenizer.MODEL: "llama", **dict(zip(keys, map(list, zip(*pieces, strict=True)), strict=True))}


def _unpacked(state):
    for name, tensor in state.items():
        weight = tensor.float().numpy()
        if "W_pack" in name:
            yield from zip((name.replace("W_pack", f"{part}_proj") for part in "qkv"), np.split(weight, 3), strict=True)
        elif name.endswith("experts.gate_up_proj"):
            names = (name.replace("gate_up", part) + ".weight" for part in ("gate", "up"))
            yield from zip(names, np.split(weight, 2, axis=1), strict=True)
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), weight
