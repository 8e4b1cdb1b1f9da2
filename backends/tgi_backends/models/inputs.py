"""A step's plan as tensors, at addresses that depend only on its shape, so that a captured pass finds them."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_backends.models.media_inputs import MediaInputs
from tgi_backends.models.plan import StepPlan
from tgi_backends.models.transfer import Mirror, Uploads, aligned
from tgi_backends.ops.interface import Step
from tgi_backends.specs.cache import CacheSpec

_SHAPES_KEPT = 512


@dataclass(frozen=True)
class Capacity:
    """The sizes that a runner's buffers are allocated for."""

    slots: int  # of the KV cache, one for each token
    sequences: int  # rows of the slot table
    cache_length: int  # its columns: the most cached tokens of one sequence
    step_tokens: int
    output_rows: int  # the most tokens of a step that get logits
    window_slots: int = 0  # if windowed layers have a smaller pool, and a slot table, of their own

    def slots_of(self, cache: CacheSpec) -> int:
        return self.window_slots if cache.window and self.window_slots else self.slots


class Shape(NamedTuple):
    """The sizes of one step, on which a captured pass depends."""

    tokens: int
    sequences: int
    outputs: int
    decode_count: int
    longest_query: int

    @classmethod
    def of(cls, plan: StepPlan) -> "Shape":
        tokens, sequences = len(plan.token_ids), len(plan.table_rows)
        if tokens == sequences:
            return cls(tokens, tokens, len(plan.output_rows), tokens, 1)
        counts = [stop - start for start, stop in pairwise(plan.row_starts)]
        decode_count = next(index for index, count in enumerate(counts) if count > 1)
        return cls(tokens, sequences, len(plan.output_rows), decode_count, max(counts))


class Views(NamedTuple):
    step: Step
    # One for each token. `owners` holds its sequence's row of the slot table.
    positions: Tensor
    owners: Tensor
    prompt_lengths: Tensor


class WindowTable:
    """The slot table of the windowed layers. Only the entries within a sequence's window mean anything."""

    def __init__(self, capacity: Capacity, uploads: Uploads, slot_table: Tensor) -> None:
        self._table = torch.empty_like(slot_table)
        self._host_table = self._table.numpy() if uploads.device.type == "cpu" else None
        self._slots = Mirror(uploads, capacity.step_tokens)
        self._spare_slot = capacity.window_slots
        self._uploads = uploads

    def load(self, plan: StepPlan, tokens: int) -> None:
        """Send the window slots of the plan's tokens, padded to `tokens`."""
        self._slots.host[: len(plan.window_slots)] = plan.window_slots
        self._slots.host[len(plan.window_slots) : tokens] = self._spare_slot
        self._slots.send(0, tokens)

    def store_prefixes(self, plan: StepPlan) -> None:
        for table_row, start, slots in plan.window_prefixes:
            self._uploads.copy(slots, self._table[table_row, start:])

    def store_on_host(self, plan: StepPlan) -> None:
        assert self._host_table is not None
        self._host_table[plan.owners, plan.positions] = self._slots.host[: len(plan.owners)]

    def view(self, step: Step) -> Step:
        return replace(step, slots=self._slots.tensor[: len(step.slots)], slot_table=self._table)


class StepInputs:
    """The arrays of `StepPlan.columns` lie end to end in one buffer, so that one short copy sends them all.

    `output_rows` ends at a fixed address, where the others begin. So their addresses do not depend on the number of
    outputs, nor its address on the number of tokens, and any CUDA graph of the layers can precede any of the head.
    """

    def __init__(
        self,
        capacity: Capacity,
        uploads: Uploads,
        slot_table: Tensor,
        has_adapters: bool,
        media: MediaInputs | None = None,
    ) -> None:
        self._capacity = capacity
        self._slot_table = slot_table
        self._media = media
        self._origin = aligned(capacity.output_rows)
        self._mirror = Mirror(uploads, self._origin + len(StepPlan().columns()) * aligned(capacity.step_tokens + 1))
        self.windows = WindowTable(capacity, uploads, slot_table) if capacity.window_slots else None
        self._adapters = None
        if has_adapters:
            self._adapters = torch.zeros(2, aligned(capacity.step_tokens), dtype=torch.int32, device=uploads.device)
        self.views = lru_cache(_SHAPES_KEPT)(self._views)
        self._places = lru_cache(_SHAPES_KEPT)(self._lay_out)

    def load(self, plan: StepPlan, shape: Shape) -> None:
        """Send the plan to the device, padded to `shape`."""
        host, places = self._mirror.host, self._places(shape)
        for place, column in zip(places, plan.columns(), strict=True):
            host[place.start : place.start + len(column)] = column
        if (len(plan.token_ids), len(plan.table_rows), len(plan.output_rows)) != shape[:3]:
            for place, column, padding in zip(places, plan.columns(), self._padding(plan, shape), strict=True):
                host[place.start + len(column) : place.stop] = padding
        self._mirror.send(places[-1].start, places[-2].stop)
        if self._media:
            self._media.load(plan, shape.tokens)
        if self.windows:
            self.windows.load(plan, shape.tokens)

    def _padding(self, plan: StepPlan, shape: Shape) -> tuple[int | np.ndarray, ...]:
        """For each of `StepPlan.columns`. Padding tokens write to a spare slot and a spare row of the slot table."""
        slot, table_row, tokens = self._capacity.slots, self._capacity.sequences, len(plan.token_ids)
        # Padding sequences have one token each in a step that only decodes, and otherwise none.
        row_starts, length = (np.arange(tokens + 1, shape.tokens + 1), 1) if shape.decode_count else (tokens, 0)
        return 0, 0, slot, table_row, 1, row_starts, length, table_row, (plan.output_rows or [0])[-1]

    def _lay_out(self, shape: Shape) -> list[slice]:
        """In the order of `StepPlan.columns`."""
        sizes = [*[shape.tokens] * 5, shape.sequences + 1, shape.sequences, shape.sequences, shape.outputs]
        starts = [*accumulate(map(aligned, sizes[:-2]), initial=self._origin), self._origin - aligned(shape.outputs)]
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]

    def _views(self, shape: Shape) -> Views:
        columns = [self._mirror.tensor[place] for place in self._places(shape)]
        token_ids, positions, slots, owners, prompt_lengths, row_starts, cache_lengths, table_rows, outputs = columns
        step = Step(
            token_ids=token_ids,
            slots=slots,
            row_starts=row_starts,
            cache_lengths=cache_lengths,
            table_rows=table_rows,
            slot_table=self._slot_table,
            output_rows=outputs,
            decode_count=shape.decode_count,
            longest_query=shape.longest_query,
            positions=positions,
            prompt_lengths=prompt_lengths,
            adapters=None if self._adapters is None else self._adapters[0, : shape.tokens],
            output_adapters=None if self._adapters is None else self._adapters[1, : shape.outputs],
        )
        if self._media:
            step = self._media.view(step)
        if self.windows:
            step = replace(step, windowed=self.windows.view(step))
        return Views(step, positions, owners, prompt_lengths)
