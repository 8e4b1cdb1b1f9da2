"""Our own matmul kernels: a GEMV for a single token, and a tiled GEMM with split-K for any number."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton.activations import apply_activation, clamped_swiglu
from tgi_backends.ops.triton.dequantise import load_plane, load_weights
from tgi_backends.ops.triton.launch import ceil_div, fit_tile
from tgi_backends.ops.triton.tiling import Tiling
from tgi_backends.ops.triton.weights import Factor, Weight
from tgi_backends.ops.triton.workspace import Workspace


class Tiles(NamedTuple):
    """A `Tiling` as a kernel sees it, with the scratch memory of split-K."""

    partial_sums: Tensor | None  # float32 [tiles, splits, 1 or 2 if gated, OUTPUTS, ROWS]
    arrivals: Tensor | None  # int32 [tiles], zero between launches
    ROWS: tl.constexpr
    OUTPUTS: tl.constexpr
    COLUMNS: tl.constexpr
    STAGES: tl.constexpr


def plan_tiles(
    tiling: Tiling, row_tiles: int, outputs: int, factor: Factor, workspace: Workspace
) -> tuple[tuple[int, int, int], Tiles]:
    """The grid and the `Tiles` of a kernel that calls `multiply_tile`."""
    grid = (row_tiles, ceil_div(outputs, tiling.outputs), tiling.splits)
    partial_sums = arrivals = None
    if tiling.can_split:  # even if it does not, so that one compiled kernel serves any number of splits
        shared = grid[0] * grid[1] if tiling.splits > 1 else 1
        size = shared * tiling.splits * len(factor.halves()) * tiling.outputs * tiling.rows
        # Asking for a round size saves growing the buffer many times during warm-up.
        partial_sums = workspace.take("partial sums", torch.float32, ceil_div(size, 1 << 22) << 22)
        arrivals = workspace.take("arrivals", torch.int32, ceil_div(shared, 1 << 12) << 12)
    return grid, Tiles(partial_sums, arrivals, *map(tl.constexpr, (*tiling[:3], tiling.stages)))


def multiply_row(x: Tensor, factor: Factor, out: Tensor) -> None:
    width, outputs = x.shape[1], out.shape[1]
    rows, columns = fit_tile(max(width, 32), 1024, 4096 if factor.weight.scales is None else 8192)
    _multiply_row[(ceil_div(outputs, rows),)](x, factor, out, outputs, width, rows, columns)


def multiply_rows(
    x: Tensor, x_scales: Tensor | None, factor: Factor, out: Tensor, tiling: Tiling, workspace: Workspace
) -> None:
    """`x_scales` come with an `x` in FP8."""
    (count, width), outputs = x.shape, out.shape[1]
    grid, tiles = plan_tiles(tiling, ceil_div(count, tiling.rows), outputs, factor, workspace)
    _multiply_rows[grid](
        x,
        x.stride(0),
        x_scales,
        factor,
        out,
        out.stride(0),
        count,
        outputs,
        tiles,
        width,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["out", "outputs"])
def _multiply_row(
    x: tl.tensor,
    factor: Factor,
    out: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Streams a few rows of the weight through each program, with no tensor cores and no sums across programs."""
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = tl.minimum(output, outputs - 1).to(tl.int64)
    sums = tl.full((OUTPUTS, COLUMNS // 8), 0.0, tl.float32)
    up_sums = tl.full((OUTPUTS, COLUMNS // 8), 0.0, tl.float32)
    for step in range((WIDTH + COLUMNS - 1) // COLUMNS):
        column = (tl.arange(0, COLUMNS) + step * COLUMNS)[None, :]
        inputs = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
        sums += _sum_runs(load_weights(factor.weight, source, step, WIDTH, COLUMNS).to(tl.float32) * inputs)
        if factor.GATED:
            up_sums += _sum_runs(load_weights(factor.up, source, step, WIDTH, COLUMNS).to(tl.float32) * inputs)
    tl.store(out + output, _finish(tl.sum(sums, 1), tl.sum(up_sums, 1), factor, source), output < outputs)


@triton.jit
def _sum_runs(terms: tl.tensor) -> tl.tensor:
    """Add up the eight neighbours that a thread holds. With fewer registers, all programs fit on the GPU at once."""
    return tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 8, 8)), 2)


@triton.jit(do_not_specialize=["count"])
def _multiply_rows(
    x: tl.tensor,
    stride: tl.tensor,
    x_scales: tl.tensor,
    factor: Factor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    tiles: Tiles,
    WIDTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * tiles.ROWS + tl.arange(0, tiles.ROWS)).to(tl.int64)
    scales = None if x_scales is None else x_scales + row
    multiply_tile(x + row * stride, scales, None, factor, 0, out + row * out_stride, row < count, outputs, tiles, WIDTH)


@triton.jit
def multiply_tile(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    order: tl.tensor,
    factor: Factor,
    first_source: tl.tensor,
    targets: tl.tensor,
    wanted: tl.tensor,
    outputs: tl.tensor,
    tiles: Tiles,
    WIDTH: tl.constexpr,
) -> None:
    """Multiply the `wanted` tokens at `inputs` by the matrix that starts at row `first_source`, and store them.

    `input_scales` is None unless the inputs are FP8, and `order` is None if they are already in the matrix's order.
    The weights are the left operand, since Hopper's tensor cores want at least 64 rows of that but only 8 of x.
    """
    output = tl.program_id(1) * tiles.OUTPUTS + tl.arange(0, tiles.OUTPUTS)
    source = first_source + tl.minimum(output, outputs - 1).to(tl.int64)
    sums = tl.full((tiles.OUTPUTS, tiles.ROWS), 0.0, tl.float32)
    up_sums = tl.full((tiles.OUTPUTS, tiles.ROWS), 0.0, tl.float32)
    STEPS: tl.constexpr = (WIDTH + tiles.COLUMNS - 1) // tiles.COLUMNS
    split, splits = tl.program_id(2), tl.num_programs(2)
    for step in tl.range(split * STEPS // splits, (split + 1) * STEPS // splits, num_stages=tiles.STAGES):
        column = (tl.arange(0, tiles.COLUMNS) + step * tiles.COLUMNS)[:, None]
        inside = (column < WIDTH) | (STEPS * tiles.COLUMNS == WIDTH)
        if order is not None:
            column = tl.load(order + column, inside, -1)
            inside = column >= 0
        x = tl.load(inputs[None, :] + column, inside & wanted[None, :], 0.0)
        sums = _accumulate(sums, factor.weight, source, step, x, WIDTH, tiles.COLUMNS)
        if factor.GATED:
            up_sums = _accumulate(up_sums, factor.up, source, step, x, WIDTH, tiles.COLUMNS)

    is_last = splits == 1
    if tiles.partial_sums is not None:  # noqa: SIM102 (this test is made when compiling, the next when running)
        if splits > 1:
            sums, up_sums, is_last = _join_splits(sums, up_sums, wanted, tiles, factor.GATED)
    if is_last:
        if input_scales is not None:
            scale = tl.load(input_scales, wanted, 0.0)[None, :]
            sums, up_sums = sums * scale, up_sums * scale
        result = _finish(sums, up_sums, factor, source[:, None])
        tl.store(targets[None, :] + output[:, None], result, wanted[None, :] & (output < outputs)[:, None])


@triton.jit
def _accumulate(
    sums: tl.tensor,
    weight: Weight,
    source: tl.tensor,
    step: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if x.dtype == tl.float8e4nv:
        # A step is one group. Adding the groups up here also spares them the short accumulator of Hopper's FP8 cores.
        scale = tl.load(weight.scales + source * (WIDTH // COLUMNS) + step)
        sums += tl.dot(load_plane(weight.data, source, step, WIDTH, COLUMNS), x) * scale[:, None]
    else:
        sums = tl.dot(load_weights(weight, source, step, WIDTH, COLUMNS).to(x.dtype), x, sums, input_precision="ieee")
    return sums


@triton.jit
def _join_splits(sums: tl.tensor, up_sums: tl.tensor, wanted: tl.tensor, tiles: Tiles, GATED: tl.constexpr) -> tl.tuple:
    """The last program to finish a tile adds up all its splits. It goes in their order, so every run rounds alike."""
    SIZE: tl.constexpr = tiles.OUTPUTS * tiles.ROWS
    STRIDE: tl.constexpr = 2 * SIZE if GATED else SIZE
    tile, splits = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    place = tl.arange(0, tiles.OUTPUTS)[:, None] + tl.arange(0, tiles.ROWS)[None, :] * tiles.OUTPUTS
    first, inside = tiles.partial_sums + tile * splits * STRIDE + place, wanted[None, :]
    tl.store(first + tl.program_id(2) * STRIDE, sums, inside)
    if GATED:
        tl.store(first + tl.program_id(2) * STRIDE + SIZE, up_sums, inside)
    # One thread counts for the whole program, so every thread's stores must come before it.
    tl.debug_barrier()
    is_last = tl.atomic_add(tiles.arrivals + tile, 1, sem="acq_rel", scope="gpu") == splits - 1
    if is_last:
        tl.store(tiles.arrivals + tile, 0)
        sums, up_sums = tl.zeros_like(sums), tl.zeros_like(sums)
        for split in tl.range(splits, num_stages=1, loop_unroll_factor=4 if tiles.ROWS == 16 else 1):
            # Past the L1 cache, which does not see other multiprocessors' stores.
            sums += tl.load(first + split * STRIDE, inside, 0.0, cache_modifier=".cg")
            if GATED:
                up_sums += tl.load(first + split * STRIDE + SIZE, inside, 0.0, cache_modifier=".cg")
    return sums, up_sums, is_last


@triton.jit
def _finish(sums: tl.tensor, up_sums: tl.tensor, factor: Factor, source: tl.tensor) -> tl.tensor:
    if factor.bias is not None:
        sums += tl.load(factor.bias + source).to(tl.float32)
    if factor.up_bias is not None:
        up_sums += tl.load(factor.up_bias + source).to(tl.float32)
    if factor.LIMIT > 0:
        sums = clamped_swiglu(sums, up_sums, factor.ALPHA, factor.LIMIT)
    else:
        sums = apply_activation(sums, factor.ACTIVATION)
        if factor.GATED:
            sums *= up_sums
    return sums
