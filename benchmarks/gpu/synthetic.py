"""Random weights and steps for the kernels' tests and benchmarks."""

from collections.abc import Sequence
from itertools import accumulate, takewhile

import torch
from torch import Tensor

from tgi_backends.ops.interface import Step, WeightRows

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


def random_weight(
    rows: int, columns: int, block_format: str | None = None, device: torch.device | None = None
) -> WeightRows:
    """A matrix that keeps the size of what it multiplies. Every bit of a quantised one's codes is random."""
    if block_format is None:
        data = (torch.randn(rows, columns, device=device) * columns**-0.5).bfloat16()
    else:
        size, block_bytes, scale_offsets, spread = _BLOCKS[block_format]
        data = torch.randint(256, (rows, columns // size, block_bytes), dtype=torch.uint8, device=device)
        for offset in scale_offsets:
            scales = torch.randn(rows, columns // size, 1, device=device) * columns**-0.5 / spread
            data[..., offset : offset + 2] = scales.half().view(torch.uint8)
    return WeightRows(rows, columns, lambda start, stop: data[start:stop].flatten(1), block_format)


def dequantised(weight: WeightRows) -> WeightRows:
    """The weight in float32, worked out without the `gguf` package, which a card's machine may lack."""
    from tgi_backends.ops.triton import block_formats

    if weight.block_format is None:
        return weight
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
    """A step for `(new rows, cache length)` pairs, with slots and table rows in random order."""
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
