"""EAGLE-3 heads, as their authors save them and as vLLM's `speculators` library does."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tgi_backends.architectures.registry import describe
from tgi_backends.checkpoints.sources.stored import PLAIN_TYPES, StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.specs.model import ModelSpec
from tgi_backends.specs.roles import layer_weights
from tgi_backends.specs.speculators import Eagle3
from tgi_backends.specs.weights import Weights, WeightSpec

TOKEN_OFFSETS = "d2t"  # for each of its logits, what to add to the index to get the token
TOKEN_MASK = "t2d"  # the same the other way round, for training
_FEATURE_LAYERS = "eagle_aux_hidden_state_layer_ids"
_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{part: f"self_attn.{part}_proj" for part in "qkvo"},
    **{part: f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def read_eagle(settings: Settings, tensors: Mapping[str, StoredTensor], model: ModelSpec) -> Eagle3:
    settings.choice("speculators_model_type", ("eagle3",))
    if model.memory_size or model.cache_policy.compresses_from:
        raise LoadError(
            f"{settings.origin} describes an EAGLE-3 head, which cannot draft for a model with cross-attention or "
            "Activation Beacon. Serve the model without it."
        )
    is_nested = settings.has("transformer_layer_config")
    own = settings.section("transformer_layer_config") if is_nested else settings
    own.integer("num_hidden_layers", most=1)
    network = describe(Settings({**own.values, "model_type": "llama", "architectures": None}, own.origin))
    return Eagle3(
        network,
        settings.integer("target_hidden_size", network.hidden_size),
        settings.integer("draft_vocab_size", network.vocab_size),
        _feature_layers(settings, len(model.layers)),
        norms_residual=settings.flag("norm_before_residual", is_nested),
        norms_features=settings.flag("norm_before_fc"),
        shares_embedding="embed_tokens.weight" not in tensors and network.hidden_size == model.hidden_size,
        prefix="layers.0" if "layers.0.hidden_norm.weight" in tensors else "midlayer",
    )


def _feature_layers(settings: Settings, count: int) -> tuple[int, ...]:
    # Under `eagle_config` they are the layers whose outputs are read.
    by_output = tuple(index + 1 for index in settings.section("eagle_config").integers(_FEATURE_LAYERS))
    layers = settings.integers(_FEATURE_LAYERS) or by_output or (2, count // 2, count - 3)
    if len(set(layers)) < len(layers) or not all(0 <= index < count for index in layers):
        raise LoadError(
            f"{settings.origin} describes a head that reads layers {list(layers)}, and its base has {count} layers. "
            f"Pair it with the model that it was trained on, or set {_FEATURE_LAYERS}."
        )
    return tuple(sorted(layers))


def eagle_weights(spec: Eagle3) -> Weights:
    hidden, features = spec.network.hidden_size, len(spec.feature_layers) * spec.feature_size
    weights = {
        "fuse": WeightSpec("fc.weight", (hidden, features)),
        "state_norm": WeightSpec(f"{spec.prefix}.hidden_norm.weight", (hidden,)),
        "norm": WeightSpec("norm.weight", (hidden,)),
        "head": WeightSpec("lm_head.weight", (spec.logits, hidden)),
    }
    for role, weight in layer_weights(spec.network.layers[0], hidden).items():
        part, _, bias = role.partition(".")
        shape = (weight.shape[0], 2 * hidden) if role in ("q", "k", "v") else weight.shape
        name = f"{spec.prefix}.{_LAYER_NAMES[part]}.{bias or 'weight'}"
        weights[f"layers.0.{role}"] = replace(weight, name=name, shape=shape)
    if spec.norms_features:
        weights["feature_norm"] = WeightSpec("input_norm.weight", (features,))
    if not spec.shares_embedding:
        weights["embed"] = WeightSpec("embed_tokens.weight", (spec.network.vocab_size, hidden))
    return weights


def read_token_ids(spec: Eagle3, offsets: StoredTensor | None, origin: str) -> list[int]:
    """The token that each of its logits stands for."""
    ids, vocab = np.arange(spec.logits), spec.network.vocab_size
    if spec.logits == vocab:  # the authors' code then ignores the table
        return ids.tolist()
    if offsets and offsets.shape == ids.shape and offsets.dtype.lower() in ("i32", "i64", "int32", "int64"):
        ids += offsets.read(0, len(ids)).view(PLAIN_TYPES[offsets.dtype]).ravel()
        if ids.min() >= 0 and ids.max() < vocab:
            return ids.tolist()
    raise LoadError(
        f"{origin} has no tensor {TOKEN_OFFSETS} that maps its {spec.logits} logits to the model's {vocab} tokens. "
        "Check that the config and the weights belong to the same head."
    )
