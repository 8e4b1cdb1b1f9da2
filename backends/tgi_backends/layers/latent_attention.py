"""One layer's multi-head latent attention, in the absorbed form, which never computes a head's key or value.

A key is `k_up @ latent`, so its product with a query is the latent's product with `query @ k_up`. Likewise `v_up` can
wait until the latents have been averaged. All heads thus attend to the cached latents, as if those were one KV head.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tgi_backends.layers.adapters import AdaptedMatrix, load_updates
from tgi_backends.layers.attention import BaseAttention
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.positions import Angles
from tgi_backends.ops.interface import KvCache, LowRank, Scores, Step
from tgi_backends.ops.reference import stack_dense
from tgi_backends.specs.model import AttentionSpec
from tgi_backends.specs.positions import Rope


class LatentAttention(BaseAttention):
    def __init__(self, builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> None:
        super().__init__(builder, spec, role)
        assert spec.latent and isinstance(spec.positions, Rope)
        heads, latent = self.heads, spec.latent
        self._rope, self._scores = spec.positions, Scores(spec.scale)
        self._kv_down = _Projection(builder, role("kv_down"))
        self._kv_norm = builder.norm(role("kv_down_norm"), latent.norm)
        self._q_down = _Projection(builder, role("q_down")) if latent.query_rank else None
        if latent.query_rank:
            self._q_norm = builder.norm(role("q_down_norm"), latent.norm)
            self._short_queries = builder.buffer("short queries", latent.query_rank)
        query = "q_up" if latent.query_rank else "q"
        self._q = _Projection(builder, role(f"{query}_rotary"), role(query))
        self._k_up = _ByHead(builder, role("k_up"), transposed=True)
        self._v_up = _ByHead(builder, role("v_up"), transposed=False)
        # The ops' `qkv`, and after it the unrotated part of each query, so that one matmul gives both parts.
        self._projected = builder.buffer("qkv", heads.qkv_width + heads.query * (spec.head_dim - latent.rotary))
        self._averaged = builder.buffer("averaged latents", heads.query * heads.size)

    def mix(self, x: Tensor, step: Step, angles: Angles, cache: KvCache, attends: bool = True) -> None:
        ops, heads, tokens = self._ops, self.heads, x.shape[0]
        projected, averaged = self._projected[:tokens], self._averaged[:tokens]
        qkv, unrotated = projected.tensor_split([heads.qkv_width], dim=1)
        first = heads.query * heads.size
        absorbed, compressed, queries = projected.tensor_split([first, first + heads.size + heads.rotary], dim=1)
        latent = compressed[:, : heads.size]

        self._kv_down.forward(x, step.adapters, compressed)
        ops.add_norm(latent, None, self._kv_norm, latent)
        if self._q_down:
            short = self._short_queries[:tokens]
            self._q_down.forward(x, step.adapters, short)
            ops.add_norm(short, None, self._q_norm, short)
            x = short
        self._q.forward(x, step.adapters, queries)
        ops.rope_store(qkv, angles[self._rope], step.slots, cache, heads, None, self._rope.interleaved)
        if attends:
            self._k_up.forward(unrotated, step.adapters, absorbed)
            ops.attend(qkv, step, cache, heads, self._scores, averaged)
            self._v_up.forward(averaged, step.adapters, self._own_mixed[:tokens])


class _Projection:
    """A matmul by the stacked `roles`, with what adapters add to it."""

    def __init__(self, builder: Builder, *roles: str) -> None:
        self._ops = builder.ops
        self._matrix, self._updates = builder.matrix(*roles), load_updates(builder, *roles)

    def forward(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        self._ops.linear(x, self._matrix, out)
        if self._updates:
            self._updates.add(x, adapters, out)


class _ByHead:
    """Multiplies each head's columns by that head's rows of a weight, or by their transpose."""

    def __init__(self, builder: Builder, role: str, transposed: bool) -> None:
        self._ops = ops = builder.ops
        heads = len(builder.share.heads)
        weights = stack_dense([builder.rows(role)], ops.dtype, torch.device("cpu")).unflatten(0, (heads, -1))
        self._matrices = ops.pack_by_head(weights.mT if transposed else weights)

        def of_head(update: LowRank, head: int) -> LowRank:
            up = update.up.chunk(heads)[head]
            return replace(update, down=up.T, up=update.down.T) if transposed else replace(update, up=up)

        self._updates = AdaptedMatrix(builder, [role], heads, of_head).updates  # for every head or for none

    def forward(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        self._ops.linear_by_head(x, self._matrices, out)
        if heads := len(self._updates):
            for updates, source, target in zip(self._updates, x.chunk(heads, 1), out.chunk(heads, 1), strict=True):
                updates.add(source, adapters, target)
