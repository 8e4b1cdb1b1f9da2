"""`TpPartModel.config`: a flat summary of a model's spec. Its attributes are public, and no layer reads it."""

from dataclasses import dataclass

from tgi_backends.specs.beacon import BeaconPolicy
from tgi_backends.specs.model import DtypeName, MlpSpec, ModelSpec, MoeSpec, Task
from tgi_backends.specs.positions import Rope


@dataclass(frozen=True)
class MoeConfig:
    sparse_layers: frozenset[int]
    experts: int
    experts_per_token: int
    expert_size: int
    shared_expert_size: int
    normalise_top_k: bool


@dataclass(frozen=True)
class ModelConfig:
    family: str
    variant: str
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    stored_dtype: DtypeName
    rope: Rope | None
    task: Task
    tied_head: bool
    norm_head: bool
    windows: tuple[int | None, ...]  # each layer's sliding window; empty if none has one
    moe: MoeConfig | None
    beacon: BeaconPolicy | None


def summarise(spec: ModelSpec, intermediate_size: int) -> ModelConfig:
    """`intermediate_size` is the config's own, for a model that has no dense MLP."""
    windows = tuple(layer.attention.window for layer in spec.layers)
    dense = (layer.mlp.size for layer in spec.layers if isinstance(layer.mlp, MlpSpec))
    return ModelConfig(
        family=spec.family,
        variant=spec.variant,
        hidden_size=spec.hidden_size,
        layers=len(spec.layers),
        heads=spec.attention.heads,
        kv_heads=spec.attention.kv_heads,
        head_dim=spec.attention.head_dim,
        intermediate_size=next(dense, intermediate_size),
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions,
        norm_eps=spec.final_norm.eps,
        stored_dtype=spec.stored_dtype,
        rope=next(iter(spec.ropes), None),
        task=spec.task,
        tied_head=spec.tied_head,
        norm_head=spec.norm_head,
        windows=windows if any(windows) else (),
        moe=_summarise_experts(spec),
        beacon=spec.cache_policy if isinstance(spec.cache_policy, BeaconPolicy) else None,
    )


def _summarise_experts(spec: ModelSpec) -> MoeConfig | None:
    sparse = {index: layer.mlp for index, layer in enumerate(spec.layers) if isinstance(layer.mlp, MoeSpec)}
    if not sparse:
        return None
    moe = sparse[min(sparse)]
    shared_size = moe.shared.size if moe.shared else 0
    return MoeConfig(
        frozenset(sparse), moe.experts, moe.experts_per_token, moe.expert.size, shared_size, moe.normalise_top_k
    )
