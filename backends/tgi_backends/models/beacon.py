"""Activation Beacon's pass, which compresses a full window of cached tokens into a few summary tokens, its beacons.

Each beacon runs as a one-token sequence over its own list of slots, so the attention kernels need no special mask.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tgi_backends.layers.attention import Attention
from tgi_backends.layers.builder import Builder
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.layer import Layer
from tgi_backends.layers.mlp import Mlp
from tgi_backends.layers.positions import Angles, Rotary
from tgi_backends.ops.interface import KvCache, Step
from tgi_backends.specs.beacon import BeaconPolicy
from tgi_backends.specs.model import MlpSpec


class BeaconCompressor:
    def __init__(self, policy: BeaconPolicy, builder: Builder, decoder: Decoder) -> None:
        self._policy, self._decoder = policy, decoder
        (self._rope,) = decoder.ropes
        self._head_dim = builder.spec.attention.head_dim
        self._rotary = Rotary(self._rope, self._head_dim, builder.ops.device)
        self._embedding = builder.matrix("beacon.embed")
        self._stored_angles = builder.buffer("stored angles", self._head_dim, torch.float32)
        self._layers = [self._load_twin(builder, index, layer) for index, layer in enumerate(decoder.layers)]

    def compress(self, caches: Sequence[KvCache], cached: Tensor, compressed: int, slots: Tensor) -> None:
        for first in range(0, len(slots), len(self._stored_angles)):
            own = slots[first : first + len(self._stored_angles)]
            beacons = torch.arange(first, first + len(own), dtype=torch.int32, device=own.device)
            ratio = self._policy.window // len(slots)
            step, positions = _describe(self._policy, compressed, ratio, cached, beacons, own)
            angles = torch.empty(len(own), self._head_dim, device=own.device)
            self._rotary.fill(positions, positions, angles)
            self._rotary.fill(compressed + beacons, positions, self._stored_angles[: len(own)])
            self._decoder.ops.run(partial(self._forward, step, {self._rope: angles}, caches))

    def _forward(self, step: Step, angles: Angles, caches: Sequence[KvCache]) -> None:
        decoder = self._decoder
        decoder.ops.embed(step.token_ids, self._embedding, 0, decoder.residual[: len(step.slots)])
        decoder.run_layers(self._layers, step, angles, caches, None)

    def _load_twin(self, builder: Builder, index: int, layer: Layer) -> Layer:
        """The layer as beacons see it: with their own projection wherever the checkpoint has one."""

        def role(name: str) -> str:
            twin = f"layers.{index}.beacon.{name}"
            return twin if builder.has(twin) else f"layers.{index}.{name}"

        spec = builder.spec.layers[index]
        assert isinstance(spec.mlp, MlpSpec)
        attention = _BeaconAttention(builder, spec.attention, role)
        attention.stored_angles = self._stored_angles
        mlp = Mlp(builder, spec.mlp, role) if "mlp" in self._policy.twins else layer.mlp
        return replace(layer, attention=attention, mlp=mlp)


class _BeaconAttention(Attention):
    """A beacon attends from the end of its span, but its key is kept at its place in the compressed cache."""

    stored_angles: Tensor

    def mix(self, x: Tensor, step: Step, angles: Angles, cache: KvCache, attends: bool = True) -> None:
        super().mix(x, step, angles, cache, attends)
        self._store(step, dict.fromkeys(angles, self.stored_angles[: len(x)]), cache)


def _describe(
    beacon: BeaconPolicy, compressed: int, ratio: int, cached: Tensor, beacons: Tensor, slots: Tensor
) -> tuple[Step, Tensor]:
    """A beacon sees the earlier windows' beacons, a span of this window, and itself. Also gives its position."""
    earlier = compressed if beacon.attend_previous else 0
    span_start = beacons * (ratio if beacon.attention == "segmentation" else 0)
    span_end = torch.full_like(beacons, beacon.window) if beacon.attention == "full-coverage" else (beacons + 1) * ratio
    own_column = earlier + span_end - span_start

    columns = torch.arange(earlier + beacon.window + 1, device=beacons.device)
    source = torch.where(columns < earlier, columns, columns - earlier + compressed + span_start[:, None])
    table = torch.where(columns < own_column[:, None], cached[source.clamp_max(len(cached) - 1)], slots[:, None])
    row_starts = torch.arange(len(beacons) + 1, dtype=torch.int32, device=beacons.device)
    step = Step(
        token_ids=torch.zeros_like(beacons),
        slots=slots,
        row_starts=row_starts,
        cache_lengths=own_column + 1,
        table_rows=row_starts[:-1],
        slot_table=table,
        output_rows=row_starts[:0],
        decode_count=len(beacons),
        longest_query=1,
    )
    return step, compressed + span_end - span_start
