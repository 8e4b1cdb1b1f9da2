"""LoRA: two thin matmuls, in which each token takes its own adapter's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import LowRank
from tgi_backends.ops.triton.launch import ceil_div, power_of_two
from tgi_backends.ops.triton.workspace import Workspace

_ROWS = 16


class StackedUpdates(NamedTuple):
    """An adapter's updates lie side by side along the rank, which zeros pad to that of the others."""

    adapters: Tensor  # int32 [n]
    down: Tensor  # [n, rank, inputs]
    up: Tensor  # [n, outputs, rank]


def stack_updates(updates: Sequence[LowRank], dtype: torch.dtype, device: torch.device) -> StackedUpdates:
    adapters = sorted({update.adapter for update in updates})
    owned = [[update for update in updates if update.adapter == adapter] for adapter in adapters]
    rank = 16 * ceil_div(max(sum(len(update.down) for update in own) for own in owned), 16)
    outputs = max(update.first_output + len(update.up) for update in updates)
    down = torch.zeros(len(adapters), rank, updates[0].down.shape[1], dtype=dtype)
    up = torch.zeros(len(adapters), outputs, rank, dtype=dtype)
    for index, own in enumerate(owned):
        first = 0
        for update in own:
            ranks = slice(first, first := first + len(update.down))
            down[index, ranks] = update.down
            up[index, update.first_output : update.first_output + len(update.up), ranks] = update.up
    return StackedUpdates(torch.tensor(adapters, dtype=torch.int32, device=device), down.to(device), up.to(device))


def add_low_rank(x: Tensor, row_adapters: Tensor, updates: StackedUpdates, out: Tensor, workspace: Workspace) -> None:
    count = x.shape[0]
    thin = workspace.take("low rank", x.dtype, count, updates.down.shape[1])
    for source, weights, target, tile, adds in ((x, updates.down, thin, 16, False), (thin, updates.up, out, 128, True)):
        adapters, outputs, width = weights.shape
        columns = min(max(power_of_two(width), 16), 4096 // tile)
        _multiply_by_adapter[(ceil_div(count, _ROWS), ceil_div(outputs, tile), adapters)](
            source,
            source.stride(0),
            row_adapters,
            updates.adapters,
            weights,
            target,
            target.stride(0),
            count,
            outputs,
            width,
            _ROWS,
            tile,
            columns,
            adds,
        )


@triton.jit(do_not_specialize=["row_adapters", "count"])
def _multiply_by_adapter(
    x: tl.tensor,
    stride: tl.tensor,
    row_adapters: tl.tensor,
    adapters: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """A program serves one adapter's tokens in one tile, and leaves at once if there are none."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_own = tl.load(row_adapters + row, row < count, 0) == tl.load(adapters + tl.program_id(2))
    if tl.max(is_own.to(tl.int32)) > 0:
        output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
        source = weights + (tl.program_id(2).to(tl.int64) * outputs + tl.minimum(output, outputs - 1)) * WIDTH
        sums = tl.full((ROWS, OUTPUTS), 0.0, tl.float32)
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            inputs = tl.load(x + row * stride + column[None, :], is_own & (column < WIDTH)[None, :], 0.0)
            factors = tl.load(source + column[:, None], (column < WIDTH)[:, None], 0.0)
            sums = tl.dot(inputs, factors, sums, input_precision="ieee")
        target, inside = out + row * out_stride + output, is_own & (output < outputs)
        if ADDS:
            sums += tl.load(target, inside, 0.0).to(tl.float32)
        tl.store(target, sums, inside)
