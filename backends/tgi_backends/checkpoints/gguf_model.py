"""From a GGUF file's metadata and tensor names to a family's spec and weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tgi_backends.architectures.baichuan import GENERATION_KEY
from tgi_backends.architectures.parts.names import Names, best_match
from tgi_backends.architectures.registry import describe
from tgi_backends.checkpoints.gguf_architectures import ARCHITECTURES, KEYS
from tgi_backends.checkpoints.quantised.coded import as_slice, read_values
from tgi_backends.checkpoints.sources.gguf_file import GgufFile
from tgi_backends.checkpoints.sources.gguf_repacking import for_kernels
from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.roles import with_biases
from tgi_backends.specs.weights import Weights

_ROPE_DIVISORS = "rope_freqs.weight"
_LONGROPE_DIVISORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
_MOST_DIVISORS = 4096
_LAST_TOKEN_POOLING = 3
_FAMILIES_WITH_PAIRED_ROWS = ("llama", "mixtral", "baichuan")
_MLP = ("gate", "up", "down")
_NAMES = Names(
    {
        "embed": "token_embd",
        "layers": "blk",
        "norm": "output_norm",
        "head": "output",
        "attention_norm": "attn_norm",
        "attention_output_norm": "post_attention_norm",
        "mlp_norm": "ffn_norm",
        "mlp_output_norm": "post_ffw_norm",
        "o": "attn_output",
        **{role: f"attn_{role}" for role in ("q", "k", "v", "q_norm", "k_norm")},
        **{role: f"ffn_{role}" for role in _MLP},
        "router": "ffn_gate_inp",
        **{f"experts_{role}": f"ffn_{role}_exps.weight" for role in _MLP},
        **{f"shared_{role}": f"ffn_{role}_shexp" for role in _MLP},
        "shared_router": "ffn_gate_inp_shexp",
    }
)
_SPELLINGS = (
    _NAMES,
    _NAMES.but(**{f"experts_{role}": f"ffn_{role}.{{}}" for role in _MLP}),  # before llama.cpp stacked its experts
    _NAMES.but(**dict.fromkeys(("experts_gate", "experts_up"), "ffn_gate_up_exps.weight")),
)
_PHI3_NAMES = _NAMES.but(**dict.fromkeys("qkv", "attn_qkv"), gate="ffn_up")


def gguf_spec(path: Path, file: GgufFile, baichuan_generation: int | None) -> ModelSpec:
    metadata = Settings(file.metadata, str(path))
    architecture = metadata.word("general.architecture")
    if architecture not in ARCHITECTURES:
        metadata.refuse("general.architecture", f"choose a GGUF file of type {', '.join(ARCHITECTURES)}")
    own = metadata.under(architecture + ".")
    pooling = own.integer("pooling_type", 0, least=0)
    if pooling not in (0, _LAST_TOKEN_POOLING):
        own.refuse("pooling_type", "only embedding models that pool the last token are supported")
    if own.number("expert_weights_scale", 0, above=-1) not in (0, 1):
        own.refuse("expert_weights_scale", "serve this model from its safetensors files instead")
    own.integer("context_length")

    values = {key: own.values.get(name) for key, name in KEYS.items()} | ARCHITECTURES[architecture](own)
    values["vocab_size"] = values["vocab_size"] or len(metadata.items("tokenizer.ggml.tokens"))
    values["tie_word_embeddings"] = "output.weight" not in file.tensors
    values[GENERATION_KEY] = baichuan_generation
    is_longrope = _LONGROPE_DIVISORS["long_factor"] in file.tensors
    values["rope_scaling"] = _longrope(path, own, file) if is_longrope else _rope_scaling(own)
    spec = describe(Settings(values, str(path), {key: f"{architecture}.{name}" for key, name in KEYS.items()}))
    head_dim = spec.attention.head_dim
    for key in ("attention.value_length", *(() if "partial_rotary_factor" in values else ("rope.dimension_count",))):
        if own.integer(key, head_dim) != head_dim:
            own.refuse(key, f"only models where it is the head size, {head_dim}, are supported")

    if _ROPE_DIVISORS in file.tensors:
        divisors = _divisors(path, file, _ROPE_DIVISORS)
        if len(spec.ropes) != 1 or len(divisors) != own.integer("rope.dimension_count", head_dim) // 2:
            raise LoadError(f"{_ROPE_DIVISORS} in {path} does not fit the model's RoPE. Convert the model again.")
        rope = replace(spec.ropes[0], divisors=divisors)
        spec = spec.map_layers(lambda layer: layer.with_attention(positions=rope))
    if architecture.startswith("gemma"):  # whose activations overflow float16
        spec = replace(spec, stored_dtype="bfloat16")
    return replace(spec, task="embed" if pooling else "generate")


def gguf_weights(spec: ModelSpec, file: GgufFile) -> Weights:
    _, weights = best_match((_PHI3_NAMES,) if spec.family == "phi3" else _SPELLINGS, spec, file.tensors)
    if spec.family in _FAMILIES_WITH_PAIRED_ROWS:
        weights |= {role: replace(weights[role], paired_rows=True) for role in weights if role.endswith((".q", ".k"))}
    # No key announces biases: a projection has one if the file does.
    projections = (role for role, weight in weights.items() if role.startswith("layers.") and len(weight.shape) == 2)
    biased = [role for role in projections if weights[role].name.removesuffix("weight") + "bias" in file.tensors]
    return with_biases(weights, (role for role in biased if ".experts." not in role))


def gguf_tensors(spec: ModelSpec, file: GgufFile) -> dict[str, StoredTensor]:
    """Those that are weights, in the shapes and types that our layers take."""
    tensors = {}
    for name, tensor in file.tensors.items():
        if name.endswith(".ffn_gate_inp_shexp.weight"):  # llama.cpp keeps a matrix of one row as a vector
            tensors[name] = for_kernels(replace(tensor, shape=(1, tensor.size)))
        elif name.endswith("norm.weight") and spec.final_norm.offset:
            if tensor.dtype not in FLOAT_TYPES.values():
                raise LoadError(f"{name} in the GGUF file is {tensor.dtype} instead of F32. Convert the model again.")
            tensors[name] = _WithoutOffset(tensor.shape, "F32", tensor, spec.final_norm.offset)
        elif name != _ROPE_DIVISORS and name not in _LONGROPE_DIVISORS.values():
            tensors[name] = for_kernels(tensor)
    return tensors


@dataclass(frozen=True)
class _WithoutOffset(StoredTensor):
    """llama.cpp adds Gemma's one to each norm's weight. An adapter's norms lack it, so the layers add it."""

    stored: StoredTensor
    offset: float

    def _read(self, rows: range, columns: range) -> np.ndarray:
        values = read_values(self.stored, rows).reshape(len(rows), self.columns)[:, as_slice(columns)]
        return (values.astype(np.float32) - np.float32(self.offset)).view(np.uint8)


def _rope_scaling(own: Settings) -> dict[str, Any] | None:
    kind = own.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = own.number(own.first_of("rope.scaling.factor", "rope.scale_linear"), 0.0, above=-1)
    for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor", "yarn_log_multiplier"):
        if own.number(f"rope.scaling.{key}", 1.0, above=-2) != 1.0:
            own.refuse(f"rope.scaling.{key}", "serve this model from its safetensors files instead")
    if kind == "none" or factor in (0.0, 1.0):
        return None
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": own.values.get("rope.scaling.original_context_length"),
        "beta_fast": own.values.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": own.values.get("rope.scaling.yarn_beta_slow"),
    }


def _longrope(path: Path, own: Settings, file: GgufFile) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": own.integer("rope.scaling.original_context_length"),
        "attention_factor": own.values.get("rope.scaling.attn_factor"),
        **{key: _divisors(path, file, name) for key, name in _LONGROPE_DIVISORS.items()},
    }


def _divisors(path: Path, file: GgufFile, name: str) -> tuple[float, ...]:
    tensor = file.tensors.get(name)
    if tensor and tensor.dtype == "F32" and len(tensor.shape) == 1 and 0 < tensor.size <= _MOST_DIVISORS:
        values = tensor.read(0, tensor.size).view(np.float32).ravel()
        if (values > 0).all():
            return tuple(values.tolist())
    raise LoadError(f"{name} in {path} must be a positive F32 value for each frequency. Convert the model again.")
