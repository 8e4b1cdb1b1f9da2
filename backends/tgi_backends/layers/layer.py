"""The blocks and norms of one layer, loaded as its spec says."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tgi_backends.layers.attention import Attention, BaseAttention
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.cross_attention import CrossAttention
from tgi_backends.layers.latent_attention import LatentAttention
from tgi_backends.layers.mlp import Mlp, SparseMlp
from tgi_backends.layers.replacements import load_norm
from tgi_backends.ops.interface import Norm
from tgi_backends.specs.model import LayerSpec, MoeSpec

# With the square of this as its epsilon, an RMSNorm divides by exactly this. So it serves to multiply by a vector.
_HUGE = 2.0**40


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    attention_norm: Norm | None
    attention: BaseAttention
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | SparseMlp | None  # none if cross-attention follows, as a layer of its own
    mlp_output_norm: Norm | None
    cache_index: int


def load_layers(builder: Builder, stack: str, specs: Sequence[LayerSpec]) -> list[Layer]:
    return [layer for index, spec in enumerate(specs) for layer in _load_layer(builder, stack, index, spec)]


def _load_layer(builder: Builder, stack: str, index: int, spec: LayerSpec) -> Iterator[Layer]:
    def role(name: str) -> str:
        return f"{stack}.{index}.{name}"

    def norm(name: str, place: str) -> Norm | None:
        return load_norm(builder, role(name), spec.norm) if spec.norms_at in (place, "both") else None

    def after(block: str) -> Norm | None:
        if not spec.gate_size:
            return norm(f"{block}_output_norm", "output")
        gate = builder.vector(role(f"{block}_gate")).tanh().expand(builder.spec.hidden_size)
        return Norm(gate * _HUGE, _HUGE**2)

    kind = LatentAttention if spec.attention.latent else CrossAttention if spec.attention.memory_size else Attention
    layer = Layer(
        spec,
        norm("attention_norm", "input"),
        kind(builder, spec.attention, role),
        after("attention"),
        norm("attention_norm" if spec.one_norm else "mlp_norm", "input"),
        SparseMlp(builder, spec.mlp, role) if isinstance(spec.mlp, MoeSpec) else Mlp(builder, spec.mlp, role),
        after("mlp"),
        index,
    )
    if spec.cross:
        yield replace(layer, mlp=None)
        cross = CrossAttention(builder, spec.cross, lambda name: role(f"cross.{name}"))
        layer = replace(layer, attention_norm=norm("cross.norm", "input"), attention=cross)
    yield layer
