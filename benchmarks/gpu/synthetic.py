"""Random weights and steps for the kernels' tests and benchmarks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.sources.stored import GROUP_FORMATS, SIZES
from tgi_backends.ops.interface import LowRank, Step, WeightRows
from tgi_backends.ops.reference import as_floats

# Weights and bytes per block, where its float16 fields are, and about the spread of its weights when those are 1.
_BLOCKS = {
    "Q8_0": (32, 34, [0], 74),
    "Q4_0": (32, 18, [0], 5),
    "Q4_1": (32, 20, [0, 2], 9),
    "Q5_0": (32, 22, [0], 9),
    "Q5_1": (32, 24, [0, 2], 18),
    "Q4_K": (256, 144, [0, 2], 320),
    "Q5_K": (256, 176, [0, 2], 660),
    "Q6_K": (256, 210, [208], 1370),
}
BLOCK_FORMATS = tuple(_BLOCKS)
_GROUP_SPREADS = {"INT4": 7, "INT8": 105, "FP8": 100, "NF4": 0.5, "FP4": 0.5, "MXFP4": 3, "IQ4": 67}


def random_weight(
    rows: int, columns: int, block_format: str | None = None, device: torch.device | None = None
) -> WeightRows:
    """A matrix that keeps the size of what it multiplies. Every bit of a quantised one's codes is random."""
    if block_format is None:
        data = (torch.randn(rows, columns, device=device) * columns**-0.5).bfloat16()
    elif block_format in GROUP_FORMATS:
        data = _random_groups(rows, columns, block_format, device)
    else:
        size, block_bytes, scale_offsets, spread = _BLOCKS[block_format]
        data = torch.randint(256, (rows, columns // size, block_bytes), dtype=torch.uint8, device=device)
        for offset in scale_offsets:
            scales = torch.randn(rows, columns // size, 1, device=device) * columns**-0.5 / spread
            data[..., offset : offset + 2] = scales.half().view(torch.uint8)
    return WeightRows(rows, columns, lambda start, stop: data[start:stop].flatten(1), block_format)


def _random_groups(rows: int, columns: int, block_format: str, device: torch.device | None) -> Tensor:
    kind, (size, block_bytes) = GROUP_FORMATS[block_format][0], SIZES[block_format]
    shape = (rows, columns // size)
    data = torch.randint(256, (*shape, block_bytes), dtype=torch.uint8, device=device)
    if kind == "FP8":
        data = data.where(data & 0x7F != 0x7F, 0)  # that code is a NaN
    elif kind.startswith("INT"):
        lowest, end = (0, 16) if kind == "INT4" else (-128, 128)
        data[..., 4:6] = torch.randint(lowest, end, (*shape, 1), device=device).half().view(torch.uint8)
    data[..., :4] = (torch.randn(*shape, 1, device=device) * columns**-0.5 / _GROUP_SPREADS[kind]).view(torch.uint8)
    return data


def shuffled(weight: WeightRows, columns: int) -> WeightRows:
    """The same blocks as a matrix of `columns` in random places among them, as act-order and padding leave it."""
    order = torch.randperm(weight.columns, dtype=torch.int32)
    return replace(weight, columns=columns, order=order.where(order < columns, -1))


def dequantised(weight: WeightRows) -> WeightRows:
    """The weight in float32, worked out without the `gguf` package, which a GPU's machine may lack."""
    from tgi_backends.ops.triton import block_formats

    if weight.block_format is None:
        return weight
    if weight.block_format in GROUP_FORMATS:
        return as_floats(weight)
    layout = block_formats.BLOCK_FORMATS[weight.block_format]
    fields = layout.split(weight.read(0, weight.rows).reshape(-1, layout.block_bytes))
    zero = 2 ** (layout.bits - 1) if fields.offsets is None and layout.bits < 8 else 0
    values = (fields.codes.float() - zero) * fields.scales.repeat_interleave(layout.group, dim=1)
    if fields.offsets is not None:
        values += fields.offsets.repeat_interleave(layout.group, dim=1)
    return WeightRows(weight.rows, weight.columns, lambda start, stop: values.view(weight.rows, -1)[start:stop])


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def scattered_step(sequences: Sequence[tuple[int, int]], device: torch.device, first_slot: int = 0) -> Step:
    """A step for `(new tokens, cache length)` pairs, with slots and table rows in random order."""
    rows, lengths = zip(*sequences, strict=True)
    owned = (first_slot + torch.randperm(sum(lengths), dtype=torch.int32)).split(lengths)
    table_rows = torch.randperm(len(sequences)).tolist()
    # Unused places name the slot after the last, so that a kernel which reads one finds what the caller put there.
    table = torch.full((len(sequences), max(lengths) + 1), first_slot + sum(lengths), dtype=torch.int32)
    for table_row, slots in zip(table_rows, owned, strict=True):
        table[table_row, : len(slots)] = slots
    starts = list(accumulate(rows, initial=0))
    return Step(
        token_ids=integers([0] * starts[-1], device),
        slots=torch.cat([slots[-count:] for count, slots in zip(rows, owned, strict=True)]).to(device),
        row_starts=integers(starts, device),
        cache_lengths=integers(lengths, device),
        table_rows=integers(table_rows, device),
        slot_table=table.to(device),
        output_rows=integers([stop - 1 for stop in starts[1:]], device),
        decode_count=len(list(takewhile(lambda count: count == 1, rows))),
        longest_query=max(rows),
    )


def padded(step: Step, rows: int, sequences: int) -> Step:
    """The step as a CUDA graph of that size sees it, which knows nothing of its sequences' lengths."""

    def extended(values: Tensor, length: int) -> Tensor:
        return functional.pad(values, (0, length - len(values)))

    return replace(
        step,
        token_ids=extended(step.token_ids, rows),
        slots=extended(step.slots, rows),
        row_starts=functional.pad(step.row_starts, (0, sequences + 1 - len(step.row_starts)), value=len(step.slots)),
        cache_lengths=extended(step.cache_lengths, sequences),
        table_rows=extended(step.table_rows, sequences),
        decode_count=0,
        longest_query=rows,
    )


def random_updates(inputs: int, outputs: int) -> list[LowRank]:
    """Adapter 1 changes both halves of a matrix at unlike ranks, 2 nothing, 3 the second half and 4 all of it."""
    half = outputs // 2
    places = ((1, 0, half, 3), (1, half, outputs, 18), (3, half, outputs, 8), (4, 0, outputs, 1))
    return [
        LowRank(adapter, start, torch.randn(rank, inputs) / inputs**0.5, torch.randn(stop - start, rank) / rank**0.5)
        for adapter, start, stop, rank in places
    ]
