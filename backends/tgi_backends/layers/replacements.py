"""Adapters' own versions of the embedding, the head and the norms, in a batch that others share.

Each of these is linear in its weight. So the op runs once more with an adapter's difference from the base, and the
result is added to that adapter's tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.adapters import Adapter
from tgi_backends.layers.builder import MOST_LOADED_ADAPTERS, Builder, merged, read_floats
from tgi_backends.ops.interface import Norm, Ops, WeightRows
from tgi_backends.ops.reference import as_floats
from tgi_backends.specs.model import NormSpec

_OPEN = 80.0  # its sigmoid is 1, and that of its negative as good as 0


class Differences:
    def __init__(self, builder: Builder, by_adapter: Mapping[int, Any], scratch: Tensor) -> None:
        self._ops, self._scratch = builder.ops, scratch
        self._gate_logits = builder.buffer("adapter gate", 1, torch.float32)
        self._each = [(_gate_table(builder, number), difference) for number, difference in by_adapter.items()]

    def add(self, adapters: Tensor | None, compute: Callable[[Any, Tensor], None], out: Tensor) -> None:
        """`compute` runs the op with a difference, into a buffer."""
        if adapters is None:
            return
        scratch, gate_logits = self._scratch[: len(out)], self._gate_logits[: len(out)]
        for table, difference in self._each:
            self._ops.embed(adapters, table, 0, gate_logits)
            compute(difference, scratch)
            self._ops.add_gated(scratch, gate_logits, out)


@dataclass(frozen=True)
class AdaptedNorm(Norm):
    differences: Differences | None = None


def load_norm(builder: Builder, role: str, spec: NormSpec) -> Norm:
    """For `add_norm` below."""
    base = builder.norm(role, spec)
    by_adapter = {
        number: Norm(_vector(builder, adapter, role), base.eps, _bias(builder, adapter, role), base.centred)
        for number, adapter in enumerate(builder.adapters, 1)
        if adapter.changes(role) or adapter.changes(f"{role}.bias")
    }
    if not by_adapter:
        return base
    differences = Differences(builder, by_adapter, builder.buffer("difference", builder.spec.hidden_size))
    return AdaptedNorm(base.weight, base.eps, base.bias, base.centred, differences)


def add_norm(
    ops: Ops[Any, Any], residual: Tensor, delta: Tensor | None, norm: Norm, adapters: Tensor | None, out: Tensor
) -> None:
    ops.add_norm(residual, delta, norm, out)
    if isinstance(norm, AdaptedNorm) and norm.differences:
        norm.differences.add(adapters, lambda own, scratch: ops.add_norm(residual, None, own, scratch), out)


def load_embedding_differences(builder: Builder) -> Differences | None:
    by_adapter = {
        number: builder.ops.pack([_table(builder, adapter, "embed")])
        for number, adapter in enumerate(builder.adapters, 1)
        if adapter.changes("embed")
    }
    if not by_adapter:
        return None
    return Differences(builder, by_adapter, builder.buffer("difference", builder.spec.hidden_size))


def load_head_differences(builder: Builder, rows: int) -> Differences | None:
    by_adapter = {
        number: builder.ops.pack([_table(builder, adapter, "head")], _bias(builder, adapter, "head"))
        for number, adapter in enumerate(builder.adapters, 1)
        if "head" in adapter.replacements or adapter.changes("head.bias")
    }
    if not by_adapter:
        return None
    return Differences(builder, by_adapter, builder.buffer("difference", len(builder.share.vocab), torch.float32, rows))


def _gate_table(builder: Builder, number: int) -> Any:
    """An embedding of adapters' numbers, which gives each token the logit of its gate."""
    later = MOST_LOADED_ADAPTERS if builder.loads_adapters else 0
    logits = torch.full((1 + len(builder.adapters) + later, 1), -_OPEN)
    logits[number] = _OPEN
    return builder.ops.pack([WeightRows(len(logits), 1, lambda start, stop: logits[start:stop])])


def _table(builder: Builder, adapter: Adapter, role: str) -> WeightRows:
    """The difference in the embedding or the head. The head's low-rank part is left to `Updates`."""
    share, head_dim = builder.share, builder.spec.attention.head_dim
    unit_length = role == "head" and builder.spec.norm_head
    base = as_floats(builder.rows(role if builder.has(role) else "embed", unit_length=unit_length))
    part = adapter.replacements[role].slice(share, head_dim) if role in adapter.replacements else None

    def read(start: int, stop: int) -> Tensor:
        if part is None:
            return torch.zeros(stop - start, base.columns)
        own = read_floats(part, start, stop)
        return (functional.normalize(own) if unit_length else own) - base.read(start, stop).cpu()

    table, factors = WeightRows(base.rows, base.columns, read), adapter.factors.get(role)
    return merged(table, *factors.slices(share, head_dim), factors.scale) if factors and role == "embed" else table


def _vector(builder: Builder, adapter: Adapter, role: str) -> Tensor:
    base = builder.vector(role)
    if role not in adapter.replacements:
        return torch.zeros_like(base)
    part = adapter.replacements[role].slice(builder.share, builder.spec.attention.head_dim)
    return read_floats(part).flatten().to(base.device) - base


def _bias(builder: Builder, adapter: Adapter, role: str) -> Tensor | None:
    return _vector(builder, adapter, f"{role}.bias") if builder.has(f"{role}.bias") else None
