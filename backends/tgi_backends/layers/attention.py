"""One layer's attention, over this rank's heads."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tgi_backends.layers.adapters import load_updates
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.positions import alibi_slopes
from tgi_backends.ops.interface import HeadNorm, Heads, KvCache, Step


@dataclass(frozen=True)
class Rotation:
    """The RoPE angles of a step's rows."""

    angles: Tensor | None  # None under ALiBi
    stored_angles: Tensor | None = None  # a beacon's key is kept at another position than it attends from


def local_heads(builder: Builder) -> Heads:
    config, share = builder.config, builder.share
    group = config.heads // config.kv_heads
    return Heads(len(share.heads), len(share.kv_heads), config.head_dim, group, share.heads.start % group)


class Attention:
    def __init__(self, builder: Builder, layer: int, role: Callable[[str], str]) -> None:
        config, share = builder.config, builder.share
        self._ops = builder.ops
        self._heads = heads = local_heads(builder)
        self._window = config.windows[layer] if config.windows else None
        self._slopes = self._norm = None
        if config.rope is None:
            self._slopes = alibi_slopes(config.heads)[share.heads.start : share.heads.stop].to(self._ops.device)
        if builder.has(role("q_norm")):
            self._norm = HeadNorm(builder.vector(role("q_norm")), builder.vector(role("k_norm")), config.norm_eps)
        self._qkv_matrix = builder.matrix(role("q"), role("k"), role("v"))
        self._output_matrix = builder.summed_matrix(role("o"))
        self._qkv_updates = load_updates(builder, role("q"), role("k"), role("v"))
        self._output_updates = load_updates(builder, role("o"))
        self._qkv = builder.buffer("qkv", (heads.query + 2 * heads.kv) * heads.size)
        self._mixed, self._own_mixed = builder.input_of(role("o"), "mixed")
        self._wanted = builder.buffer("wanted", self._mixed.shape[1])
        first_own = self._own_mixed.storage_offset()
        self._own_columns = slice(first_own, first_own + self._own_mixed.shape[1])

    def mix(self, x: Tensor, step: Step, rotation: Rotation, cache: KvCache, attends: bool = True) -> None:
        """Store the rows' keys and values, and leave what the rows attend to for `project`."""
        ops, rows = self._ops, x.shape[0]
        qkv = self._qkv[:rows]
        ops.linear(x, self._qkv_matrix, qkv)
        if self._qkv_updates:
            self._qkv_updates.add(x, step.adapters, qkv)
        ops.rope_store(qkv, rotation.angles, step.slots, cache, self._heads, self._norm)
        if attends:
            ops.attend(qkv, step, cache, self._heads, self._slopes, self._window, self._own_mixed[:rows])
        if rotation.stored_angles is not None:
            ops.rope_store(qkv, rotation.stored_angles, step.slots, cache, self._heads, self._norm)

    def project(self, rows: Tensor | None, adapters: Tensor | None, out: Tensor) -> None:
        """The output projection of the given `rows`, or of all."""
        mixed = (self._mixed if rows is None else self._wanted)[: out.shape[0]]
        if rows is not None:
            self._ops.take_rows(self._mixed, rows, mixed)
        self._ops.linear(mixed, self._output_matrix, out)
        if self._output_updates:
            self._output_updates.add(mixed[:, self._own_columns], adapters, out)
