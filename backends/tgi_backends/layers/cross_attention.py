"""Attention from the text to a memory: an encoder's output, or images' features."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.attention import BaseAttention
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.positions import Angles
from tgi_backends.layers.qk_norm import load_head_norm
from tgi_backends.ops.interface import KvCache, Scores, Step
from tgi_backends.specs.model import AttentionSpec


class CrossAttention(BaseAttention):
    def __init__(self, builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> None:
        super().__init__(builder, spec, role)
        self._scores = Scores(spec.scale)
        self._head_norm = load_head_norm(builder, spec, role)
        self._query_matrix, self._kv_matrix = builder.matrix(role("q")), builder.matrix(role("k"), role("v"))
        self._query_updates = load_updates(builder, role("q"))
        self._kv_updates = load_updates(builder, role("k"), role("v"))
        self._qkv = builder.buffer("qkv", self.heads.qkv_width)
        self._queries, self._kv = self._qkv.tensor_split([self.heads.query * self.heads.size], dim=1)

    def store(self, memory: Tensor, step: Step, cache: KvCache) -> None:
        """Write the keys and values of a step that consists of memory."""
        kv = self._kv[: len(memory)]
        self._ops.linear(memory, self._kv_matrix, kv)
        if self._kv_updates:
            self._kv_updates.add(memory, step.adapters, kv)
        self._ops.rope_store(self._qkv[: len(memory)], None, step.slots, cache, self.heads, self._head_norm)

    def mix(self, x: Tensor, step: Step, angles: Angles, cache: KvCache, attends: bool = True) -> None:
        if not attends:
            return
        ops, qkv, queries = self._ops, self._qkv[: len(x)], self._queries[: len(x)]
        ops.linear(x, self._query_matrix, queries)
        if self._query_updates:
            self._query_updates.add(x, step.adapters, queries)
        if self._head_norm:  # only for the queries' norm: in this layer, nothing reads the slots of text
            ops.rope_store(qkv, None, step.slots, cache, self.heads, self._head_norm)
        scores = replace(self._scores, visible=step.memory_visible)
        ops.attend(qkv, step, cache, self.heads, scores, self._own_mixed[: len(x)])
