"""From a GGUF file's metadata and tensor names to a family's spec and weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tgi_backends.architectures.parts.names import Names
from tgi_backends.architectures.registry import describe
from tgi_backends.checkpoints.sources.gguf_file import GgufFile
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.roles import with_biases
from tgi_backends.specs.weights import Weights

ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_LAST_TOKEN_POOLING = 3
_CONFIG_KEYS = {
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
}
_NAMES = Names(
    {
        "embed": "token_embd",
        "layers": "blk",
        "norm": "output_norm",
        "head": "output",
        "attention_norm": "attn_norm",
        "mlp_norm": "ffn_norm",
        "o": "attn_output",
        **{role: f"attn_{role}" for role in ("q", "k", "v", "q_norm", "k_norm")},
        **{role: f"ffn_{role}" for role in ("gate", "up", "down")},
    }
)


def gguf_spec(path: Path, file: GgufFile) -> ModelSpec:
    metadata = Settings(file.metadata, str(path))
    architecture = metadata.word("general.architecture")
    if architecture not in _ARCHITECTURES:
        metadata.refuse("general.architecture", f"choose a GGUF file of type {', '.join(_ARCHITECTURES)}")
    prefix = architecture + "."
    if metadata.integer(prefix + "expert_count", 0, least=0):
        metadata.refuse(prefix + "expert_count", "serve a mixture of experts from its safetensors files instead")
    pooling = metadata.integer(prefix + "pooling_type", 0, least=0)
    if pooling not in (0, _LAST_TOKEN_POOLING):
        metadata.refuse(prefix + "pooling_type", "only embedding models that pool the last token are supported")
    metadata.integer(prefix + "context_length")

    labels = {key: prefix + name for key, name in _CONFIG_KEYS.items()} | {"is_causal": prefix + "attention.causal"}
    values = {key: file.metadata.get(name) for key, name in labels.items()}
    values["vocab_size"] = values["vocab_size"] or len(metadata.items("tokenizer.ggml.tokens"))
    values["tie_word_embeddings"] = "output.weight" not in file.tensors
    values |= {"model_type": architecture, "rope_scaling": _rope_scaling(metadata, prefix + "rope.")}
    spec = describe(Settings(values, str(path), labels))
    head_dim = spec.attention.head_dim
    for key in (prefix + "rope.dimension_count", prefix + "attention.value_length"):
        if metadata.integer(key, head_dim) != head_dim:
            metadata.refuse(key, f"only models where it is the head size, {head_dim}, are supported")

    if ROPE_DIVISORS in file.tensors:
        rope = replace(spec.ropes[0], divisors=_divisors(path, file.tensors[ROPE_DIVISORS], head_dim // 2))
        spec = spec.map_layers(lambda layer: layer.with_attention(positions=rope))
    return replace(spec, task="embed" if pooling else "generate")


def gguf_weights(spec: ModelSpec, file: GgufFile) -> Weights:
    weights = {
        role: replace(weight, paired_rows=spec.family == "llama" and role.endswith((".q", ".k")))
        for role, weight in _NAMES.locate(spec).items()
    }
    # No key announces biases: a projection has one if the file does.
    projections = (role for role, weight in weights.items() if role.startswith("layers.") and len(weight.shape) == 2)
    biased = [role for role in projections if weights[role].name.removesuffix("weight") + "bias" in file.tensors]
    return with_biases(weights, biased)


def _rope_scaling(metadata: Settings, prefix: str) -> dict[str, Any] | None:
    kind = metadata.choice(prefix + "scaling.type", ("none", "linear", "yarn"), "linear")
    factor = metadata.number(metadata.first_of(prefix + "scaling.factor", prefix + "scale_linear"), 0.0, above=-1)
    for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier"):
        if metadata.number(f"{prefix}scaling.{key}", 1.0, above=-2) != 1.0:
            metadata.refuse(f"{prefix}scaling.{key}", "serve this model from its safetensors files instead")
    if kind == "none" or factor in (0.0, 1.0):
        return None
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": metadata.values.get(prefix + "scaling.original_context_length"),
        "beta_fast": metadata.values.get(prefix + "scaling.yarn_beta_fast"),
        "beta_slow": metadata.values.get(prefix + "scaling.yarn_beta_slow"),
    }


def _divisors(path: Path, tensor: StoredTensor, count: int) -> tuple[float, ...]:
    if (tensor.dtype, tensor.shape) == ("F32", (count,)):
        values = tensor.read(0, count).view(np.float32).ravel()
        if (values > 0).all():
            return tuple(values.tolist())
    raise LoadError(f"{ROPE_DIVISORS} in {path} must be {count} positive F32 values. Convert the model again.")
