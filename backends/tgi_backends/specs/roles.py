"""The weights that a spec calls for, each with its shape and the axis along which ranks divide it.

They are keyed by role: our name for a weight, such as "q", whatever a checkpoint calls it.
"""

from collections.abc import Iterable
from dataclasses import replace

from tgi_backends.specs.model import AttentionSpec, LatentSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, NormSpec
from tgi_backends.specs.positions import RelativeBuckets
from tgi_backends.specs.weights import Axis, Weights, WeightSpec

# Latent attention multiplies by these one head at a time, and holds them as floats however they are stored.
BY_HEAD = (".k_up", ".v_up")


def end_weights(spec: ModelSpec) -> Weights:
    """Those before and after the layers."""
    table = WeightSpec("", (spec.vocab_size, spec.hidden_size), rows_by="vocab")
    embedding = WeightSpec("", (spec.input_vocab_size, spec.hidden_size), rows_by="input_vocab")
    weights = {"embed": embedding, **stack_weights(spec, spec.attention), "head": table}
    if learned := spec.learned_positions:
        weights["positions.embed"] = WeightSpec("", (learned.rows, spec.hidden_size))
    if spec.embedding_norm:
        weights |= _norms(["embed_norm"], spec.embedding_norm, spec.hidden_size)
    return with_biases(weights, ["head"] if spec.head_biased else ())


def stack_weights(spec: ModelSpec, attention: AttentionSpec) -> Weights:
    """Those that a decoder has once, and an encoder too."""
    weights = _norms(["norm"], spec.final_norm, spec.hidden_size)
    if isinstance(attention.positions, RelativeBuckets):
        weights["relative_bias"] = WeightSpec("", (attention.positions.buckets * attention.heads,), reshaped=True)
    return weights


def layer_weights(layer: LayerSpec, hidden: int) -> Weights:
    norms = [] if layer.norms_at == "output" else ["attention_norm"] + ["mlp_norm"] * (not layer.one_norm)
    if layer.norms_at != "input":
        norms += ["attention_output_norm", "mlp_output_norm"]
    mlp = _experts(layer.mlp, hidden) if isinstance(layer.mlp, MoeSpec) else _mlp(layer.mlp, hidden, "", "mlp")
    weights = _norms(norms, layer.norm, hidden) | _attention(layer.attention, hidden) | mlp
    if layer.cross:
        cross = _norms(["norm"], layer.norm, hidden) | _attention(layer.cross, hidden)
        weights |= {f"cross.{role}": weight for role, weight in cross.items()}
    if layer.gate_size:
        weights |= dict.fromkeys(("attention_gate", "mlp_gate"), WeightSpec("", (layer.gate_size,), reshaped=True))
    return weights


def with_biases(weights: Weights, roles: Iterable[str]) -> Weights:
    def bias(weight: WeightSpec) -> WeightSpec:
        name = weight.name.removesuffix("weight") + "bias"
        return replace(weight, name=name, shape=weight.shape[:1], columns_by=None)

    return weights | {f"{role}.bias": bias(weights[role]) for role in roles}


def _norms(roles: list[str], norm: NormSpec, size: int) -> Weights:
    if not norm.weighted:
        return {}
    return with_biases(dict.fromkeys(roles, WeightSpec("", (size,))), roles if norm.biased else ())


def _attention(attention: AttentionSpec, hidden: int) -> Weights:
    if attention.latent:
        return _latent_attention(attention, attention.latent, hidden)
    query, kv = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    weights = {
        "q": WeightSpec("", (query, hidden), rows_by="heads"),
        "k": WeightSpec("", (kv, attention.memory_size or hidden), rows_by="kv_heads"),
        "v": WeightSpec("", (kv, attention.memory_size or hidden), rows_by="kv_heads"),
        "o": WeightSpec("", (hidden, query), columns_by="heads"),
    }
    if attention.qk_norm and attention.qk_norm.weighted:
        for role in "qk":
            weights[f"{role}_norm"] = {
                "head": WeightSpec("", (attention.head_dim,)),
                "each head": WeightSpec("", weights[role].shape[:1], weights[role].rows_by, reshaped=True),
                "all heads": WeightSpec("", weights[role].shape[:1]),
            }[attention.qk_norm_over]
    if attention.sinks:
        weights["sinks"] = WeightSpec("", (attention.heads,))
    return with_biases(weights, attention.biased)


def _latent_attention(attention: AttentionSpec, latent: LatentSpec, hidden: int) -> Weights:
    """A "down" matrix gives a short vector, which every rank computes, and an "up" matrix turns that into heads."""

    def heads(size: int, inputs: int) -> WeightSpec:
        return WeightSpec("", (attention.heads * size, inputs), rows_by="heads", head_dim=size)

    query, unrotated = "q_up" if latent.query_rank else "q", attention.head_dim - latent.rotary
    weights = {
        query: heads(unrotated, latent.query_rank or hidden),
        f"{query}_rotary": heads(latent.rotary, latent.query_rank or hidden),
        "kv_down": WeightSpec("", (latent.rank + latent.rotary, hidden)),
        "kv_down_norm": WeightSpec("", (latent.rank,)),
        "k_up": heads(unrotated, latent.rank),
        "v_up": heads(latent.value_dim, latent.rank),
        "o": WeightSpec(
            "", (hidden, attention.heads * latent.value_dim), columns_by="heads", head_dim=latent.value_dim
        ),
    }
    if latent.query_rank:
        weights["q_down"] = WeightSpec("", (latent.query_rank, hidden))
        weights["q_down_norm"] = WeightSpec("", (latent.query_rank,))
    return with_biases(weights, [role for role in ("q_down", "kv_down", "o") if role in weights and attention.biased])


def _mlp(mlp: MlpSpec, hidden: int, prefix: str, axis: Axis) -> Weights:
    inputs = ("gate", "up") if mlp.gated else ("up",)
    weights = {prefix + role: WeightSpec("", (mlp.size, hidden), rows_by=axis) for role in inputs}
    weights[prefix + "down"] = WeightSpec("", (hidden, mlp.size), columns_by=axis)
    return with_biases(weights, weights if mlp.biased else ())


def _experts(moe: MoeSpec, hidden: int) -> Weights:
    weights = with_biases({"router": WeightSpec("", (moe.experts, hidden))}, ["router"] if moe.router_biased else ())
    if moe.corrected:
        weights["correction"] = WeightSpec("", (moe.experts,))
    for expert in range(moe.experts):
        weights |= _mlp(moe.expert, hidden, f"experts.{expert}.", "expert")
    if moe.shared:
        weights |= _mlp(moe.shared, hidden, "shared.", "shared_expert")
    if moe.shared and moe.shared_is_gated:
        weights["shared.router"] = WeightSpec("", (1, hidden))
    return weights
