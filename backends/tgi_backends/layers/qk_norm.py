"""The norm of the queries and of the keys, before their rotation."""

from collections.abc import Callable

import torch
from torch import Tensor

from tgi_backends.layers.builder import Builder
from tgi_backends.ops.interface import HeadNorm
from tgi_backends.specs.model import AttentionSpec


def load_head_norm(builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> HeadNorm | None:
    """A norm of single heads, which `rope_store` computes."""
    norm = spec.qk_norm
    if norm is None or spec.qk_norm_over == "all heads":
        return None
    if not norm.weighted:
        query = key = torch.ones(spec.head_dim, device=builder.ops.device)
    else:
        query, key = (builder.norm(role(name), norm).weight for name in ("q_norm", "k_norm"))
    if spec.qk_norm_over == "each head":
        query, key = query.view(-1, spec.head_dim), key.view(-1, spec.head_dim)
    return HeadNorm(query, key, norm.eps, norm.centred)


class AllHeadsNorm:
    """A norm of all heads as one vector. Ranks first put that vector together, with an all-reduce."""

    def __init__(self, builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> None:
        assert spec.qk_norm
        self._ops, self._group = builder.ops, builder.group
        self._norms = [builder.norm(role(name), spec.qk_norm) for name in ("q_norm", "k_norm")]
        self._widths = [spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim]
        if self._group.size == 1:
            return

        def columns(first: int, count: int) -> slice:
            return slice(first * spec.head_dim, (first + count) * spec.head_dim)

        def places(kv_heads: range) -> list[tuple[slice, slice]]:
            """The columns of the queries and of those keys: in this rank's `qkv`, and in the whole vector."""
            own, count = builder.share, len(kv_heads)
            queries = columns(0, len(own.heads)), columns(own.heads.start, len(own.heads))
            first = len(own.heads) + kv_heads.start - own.kv_heads.start
            keys = columns(first, count), columns(spec.heads + kv_heads.start, count)
            return [queries, keys] if count else [queries]

        # Of the ranks that repeat a KV head, only the first contributes it.
        taken = 0 if builder.is_first else builder.shares[self._group.rank - 1].kv_heads.stop
        self._given = places(range(taken, builder.share.kv_heads.stop))
        self._held = places(builder.share.kv_heads)
        self._own_part = builder.buffer("own q and k", sum(self._widths)).zero_()
        self._whole = builder.buffer("whole q and k", sum(self._widths))
        self._every_row = torch.arange(len(self._whole), dtype=torch.int32, device=self._ops.device)

    def apply(self, qkv: Tensor) -> None:
        if self._group.size == 1:
            self._normalise(qkv[:, : sum(self._widths)])
            return
        own_part, whole, rows = (each[: len(qkv)] for each in (self._own_part, self._whole, self._every_row))
        for here, there in self._given:
            self._ops.take_rows(qkv[:, here], rows, own_part[:, there])
        self._ops.take_rows(own_part, rows, whole)
        self._group.all_reduce(whole)
        self._normalise(whole)
        for here, there in self._held:
            self._ops.take_rows(whole[:, there], rows, qkv[:, here])

    def _normalise(self, whole: Tensor) -> None:
        for part, norm in zip(whole.split(self._widths, dim=1), self._norms, strict=True):
            self._ops.add_norm(part, None, norm, part)
