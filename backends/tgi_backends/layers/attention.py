"""One layer's attention, over this rank's heads."""

from collections.abc import Callable

from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.positions import Angles, alibi_slopes
from tgi_backends.ops.interface import HeadNorm, KvCache, Scores, Step
from tgi_backends.ops.usage import rank_heads
from tgi_backends.specs.model import AttentionSpec
from tgi_backends.specs.positions import Alibi, Rope


class Attention:
    def __init__(self, builder: Builder, spec: AttentionSpec, role: Callable[[str], str]) -> None:
        self._ops = builder.ops
        self.heads = heads = rank_heads(spec, builder.share)
        self._rope = spec.positions if isinstance(spec.positions, Rope) else None
        slopes = self._norm = None
        if isinstance(spec.positions, Alibi):
            slopes = alibi_slopes(spec.heads)[builder.share.heads].to(self._ops.device)
        self._scores = Scores(spec.scale, spec.soft_cap, slopes, spec.window)
        if spec.qk_norm:
            query, key = (builder.norm(role(name), spec.qk_norm) for name in ("q_norm", "k_norm"))
            self._norm = HeadNorm(query.weight, key.weight, spec.qk_norm.eps)
        self._qkv_matrix = builder.matrix(role("q"), role("k"), role("v"))
        self._output_matrix = builder.summed_matrix(role("o"))
        self._qkv_updates = load_updates(builder, role("q"), role("k"), role("v"))
        self._output_updates = load_updates(builder, role("o"))
        self._qkv = builder.buffer("qkv", (heads.query + 2 * heads.kv) * heads.size)
        self._mixed, self._own_mixed = builder.input_of(role("o"), "mixed")
        self._wanted = builder.buffer("wanted", self._mixed.shape[1])
        first_own = self._own_mixed.storage_offset()
        self._own_columns = slice(first_own, first_own + self._own_mixed.shape[1])

    def mix(self, x: Tensor, step: Step, angles: Angles, cache: KvCache, attends: bool = True) -> None:
        """Project to q, k and v, write the KV cache, and attend. The result stays in a buffer for `project`."""
        ops, tokens = self._ops, x.shape[0]
        qkv = self._qkv[:tokens]
        ops.linear(x, self._qkv_matrix, qkv)
        if self._qkv_updates:
            self._qkv_updates.add(x, step.adapters, qkv)
        self._store(step, angles, cache)
        if attends:
            ops.attend(qkv, step, cache, self.heads, self._scores, self._own_mixed[:tokens])

    def _store(self, step: Step, angles: Angles, cache: KvCache) -> None:
        rotation = angles[self._rope] if self._rope else None
        self._ops.rope_store(self._qkv[: step.slots.shape[0]], rotation, step.slots, cache, self.heads, self._norm)

    def project(self, rows: Tensor | None, adapters: Tensor | None, out: Tensor) -> None:
        """The output projection of the given `rows`, or of all."""
        mixed = (self._mixed if rows is None else self._wanted)[: out.shape[0]]
        if rows is not None:
            self._ops.take_rows(self._mixed, rows, mixed)
        self._ops.linear(mixed, self._output_matrix, out)
        if self._output_updates:
            self._output_updates.add(mixed[:, self._own_columns], adapters, out)
