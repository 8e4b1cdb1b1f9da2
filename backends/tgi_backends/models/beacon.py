"""Activation Beacon's pass, which turns a full window of cache entries into a few.

Each beacon runs as a one-row sequence over its own list of slots, so the attention kernels need no special mask.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tgi_backends.layers.attention import Rotation
from tgi_backends.layers.decoder import Decoder
from tgi_backends.layers.positions import Rotary
from tgi_backends.models.plan import Compression
from tgi_backends.models.transfer import Uploads
from tgi_backends.ops.interface import KvCache, Step
from tgi_backends.specs.model import BeaconConfig


def compress(
    decoder: Decoder,
    caches: Sequence[KvCache],
    slot_table: Tensor,
    rotary: Rotary,
    compression: Compression,
    uploads: Uploads,
    step_rows: int,
) -> None:
    beacon, device = decoder.config.beacon, decoder.ops.device
    assert beacon
    table_row, compressed, _, new_slots = compression
    slots = slot_table.new_empty(len(new_slots))
    uploads.copy(new_slots, slots)
    entries = slot_table[table_row, : compressed + beacon.window]
    for first in range(0, len(new_slots), step_rows):
        beacons = torch.arange(first, min(first + step_rows, len(new_slots)), dtype=torch.int32, device=device)
        step, positions = _describe(beacon, compression, entries, beacons, slots[first : first + step_rows])
        angles = torch.empty(2, len(beacons), decoder.config.head_dim, device=device)
        rotary.fill(positions, positions, angles[0])
        rotary.fill(compressed + beacons, positions, angles[1])
        decoder.ops.run(partial(decoder.forward_beacons, step, Rotation(angles[0], angles[1]), caches))
    entries[compressed : compressed + len(new_slots)] = slots


def _describe(
    beacon: BeaconConfig, compression: Compression, entries: Tensor, beacons: Tensor, slots: Tensor
) -> tuple[Step, Tensor]:
    """A beacon sees the earlier windows' beacons, a span of this window, and itself. Also gives its position."""
    _, compressed, ratio, _ = compression
    earlier = compressed if beacon.attend_previous else 0
    span_start = beacons * (ratio if beacon.attention == "segmentation" else 0)
    span_end = torch.full_like(beacons, beacon.window) if beacon.attention == "full-coverage" else (beacons + 1) * ratio
    own_column = earlier + span_end - span_start

    columns = torch.arange(earlier + beacon.window + 1, device=beacons.device)
    source = torch.where(columns < earlier, columns, columns - earlier + compressed + span_start[:, None])
    table = torch.where(columns < own_column[:, None], entries[source.clamp_max(len(entries) - 1)], slots[:, None])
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
