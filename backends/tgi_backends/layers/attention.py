"""One layer's attention, over this rank's heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.positions import Angles, alibi_slopes, bias_by_distance
from tgi_backends.layers.qk_norm import AllHeadsNorm, load_head_norm
from tgi_backends.ops.interface import KvCache, Scores, Step
from tgi_backends.ops.usage import rank_heads
from tgi_backends.specs.model import AttentionSpec
from tgi_backends.specs.positions import Alibi, RelativeBuckets, Rope


class BaseAttention(ABC):
    """What every kind of attention ends with: the output projection."""

    def __init__(self, builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> None:
        self._ops = builder.ops
        self.heads = rank_heads(spec, builder.share)
        self._output_matrix = builder.summed_matrix(role("o"))
        self._output_updates = load_updates(builder, role("o"))
        self._mixed, self._own_mixed = builder.input_of(role("o"), "mixed")
        self._wanted = builder.buffer("wanted", self._mixed.shape[1])
        first_own = self._own_mixed.storage_offset()
        self._own_columns = slice(first_own, first_own + self._own_mixed.shape[1])

    @abstractmethod
    def mix(self, x: Tensor, step: Step, angles: Angles, cache: KvCache, attends: bool = True) -> None:
        """Project to q, k and v, write the KV cache, and attend. The result stays in a buffer for `project`."""

    def project(self, rows: Tensor | None, adapters: Tensor | None, out: Tensor) -> None:
        """The output projection of the given `rows`, or of all."""
        mixed = (self._mixed if rows is None else self._wanted)[: out.shape[0]]
        if rows is not None:
            self._ops.take_rows(self._mixed, rows, mixed)
        self._ops.linear(mixed, self._output_matrix, out)
        if self._output_updates:
            self._output_updates.add(mixed[:, self._own_columns], adapters, out)


class Attention(BaseAttention):
    def __init__(self, builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> None:
        super().__init__(builder, spec, role)
        self._rope = spec.positions if isinstance(spec.positions, Rope) else None
        self._scores = _load_scores(builder, spec, role)
        self._clip = spec.clip
        self._head_norm = load_head_norm(builder, spec, role)
        self._all_heads_norm = AllHeadsNorm(builder, spec, role) if spec.qk_norm_over == "all heads" else None
        self._qkv_matrix = builder.matrix(role("q"), role("k"), role("v"))
        self._qkv_updates = load_updates(builder, role("q"), role("k"), role("v"))
        self._qkv = builder.buffer("qkv", self.heads.qkv_width)

    def mix(self, x: Tensor, step: Step, angles: Angles, cache: KvCache, attends: bool = True) -> None:
        ops, tokens = self._ops, x.shape[0]
        qkv = self._qkv[:tokens]
        ops.linear(x, self._qkv_matrix, qkv)
        if self._qkv_updates:
            self._qkv_updates.add(x, step.adapters, qkv)
        if self._clip:
            ops.scale(qkv, 1, clip=self._clip)
        if self._all_heads_norm:
            self._all_heads_norm.apply(qkv)
        if step.windowed and (self._scores.window or self._scores.chunk):
            step = step.windowed
        self._store(step, angles, cache)
        if attends:
            scores = self._scores if step.visible is None else replace(self._scores, visible=step.visible)
            ops.attend(qkv, step, cache, self.heads, scores, self._own_mixed[:tokens])

    def _store(self, step: Step, angles: Angles, cache: KvCache) -> None:
        rotation, interleaved = (angles[self._rope], self._rope.interleaved) if self._rope else (None, False)
        qkv = self._qkv[: step.slots.shape[0]]
        self._ops.rope_store(qkv, rotation, step.slots, cache, self.heads, self._head_norm, interleaved)


def _load_scores(builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> Scores:
    own, slopes = slice(builder.share.heads.start, builder.share.heads.stop), None
    if isinstance(spec.positions, Alibi):
        slopes = alibi_slopes(spec.heads, spec.positions)[own].to(builder.ops.device)
    sinks = builder.vector(role("sinks"))[own].clone() if spec.sinks else None
    bias = None
    if isinstance(spec.positions, RelativeBuckets):
        by_bucket = builder.vector("encoder.relative_bias" if spec.positions.bidirectional else "relative_bias")
        bias = bias_by_distance(by_bucket.view(-1, spec.heads), spec.positions)[own].contiguous()
    return Scores(spec.scale, spec.soft_cap, slopes, spec.window, spec.chunk, sinks, spec.temperature, bias)
