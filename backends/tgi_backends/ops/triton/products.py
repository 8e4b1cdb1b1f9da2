"""Matrix products on our own kernels: one row by any weight, and many rows by quantised or experts' weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton.launch import ceil_div, fit_tile, power_of_two
from tgi_backends.ops.triton.rowwise import silu, take_columns
from tgi_backends.ops.triton.weights import Weight, load_weights

_FEW_ROWS = 48


class Factor(NamedTuple):
    """What rows are multiplied by. If `GATED`, the result is silu(x @ weight.T) * (x @ up.T), for one `order`."""

    weight: Weight
    bias: Tensor | None = None
    up: Weight | None = None
    up_bias: Tensor | None = None
    GATED: tl.constexpr = tl.constexpr(False)  # Triton 3.6 cannot compare `up` with None


def gated(gate: Weight, up: Weight, gate_bias: Tensor | None = None, up_bias: Tensor | None = None) -> Factor:
    return Factor(gate, gate_bias, up, up_bias, tl.constexpr(True))


class Tiling(NamedTuple):
    rows: int
    outputs: int
    columns: int
    warps: int
    stages: int


def choose_tiling(rows: int, x: Tensor, factor: Factor) -> Tiling:
    """Few rows wait for memory and need many programs; many rows wait for arithmetic and need large tiles."""
    widest = max(power_of_two(x.shape[1]), 32)
    if x.element_size() == 4:
        return Tiling(32, 64, 32, 8, 1)
    if rows <= _FEW_ROWS:
        columns, warps = (128, 4) if factor.weight.scales is None else (256, 8)
        return Tiling(16, 32, min(columns, widest), warps, 3)
    return Tiling(128, 128 if factor.up is None else 64, min(64, widest), 8, 3)


def multiply(x: Tensor, factor: Factor, out: Tensor) -> None:
    if factor.weight.order is not None:
        x = take_columns(x, factor.weight.order[0])
    (count, width), outputs = x.shape, out.shape[1]
    if count == 1:
        rows, columns = fit_tile(max(width, 8), 1024, 4096)
        _multiply_row[(ceil_div(outputs, rows),)](x, factor, out, outputs, width, rows, columns)
        return
    tiling = choose_tiling(count, x, factor)
    _multiply_rows[(ceil_div(count, tiling.rows), ceil_div(outputs, tiling.outputs))](
        x,
        x.stride(0),
        factor,
        out,
        out.stride(0),
        count,
        outputs,
        width,
        *tiling[:3],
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
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inputs = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
        sums += _sum_runs(load_weights(factor.weight, source, first, WIDTH, COLUMNS).to(tl.float32) * inputs)
        if factor.GATED:
            up_sums += _sum_runs(load_weights(factor.up, source, first, WIDTH, COLUMNS).to(tl.float32) * inputs)
    tl.store(out + output, _finish(tl.sum(sums, 1), tl.sum(up_sums, 1), factor, source), output < outputs)


@triton.jit
def _sum_runs(products: tl.tensor) -> tl.tensor:
    """Add up the eight neighbours that a thread holds. With fewer registers, all programs fit on the card at once."""
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // 8, 8)), 2)


@triton.jit(do_not_specialize=["count"])
def _multiply_rows(
    x: tl.tensor,
    stride: tl.tensor,
    factor: Factor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    inputs = x + tl.minimum(row, count - 1) * stride
    multiply_tile(inputs, None, factor, 0, out + row * out_stride, row < count, outputs, WIDTH, OUTPUTS, COLUMNS)


@triton.jit
def multiply_tile(
    inputs: tl.tensor,
    order: tl.tensor,
    factor: Factor,
    first_source: tl.tensor,
    targets: tl.tensor,
    wanted: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiply the rows at `inputs` by the matrix that starts at row `first_source`, and store the `wanted` ones.

    `order` is None if the rows are already in the matrix's order.
    The weights are the left operand, since Hopper's tensor cores want at least 64 rows of that but only 8 of x.
    """
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    source = first_source + tl.minimum(output, outputs - 1).to(tl.int64)
    sums = tl.full((OUTPUTS, inputs.shape[0]), 0.0, tl.float32)
    up_sums = tl.full((OUTPUTS, inputs.shape[0]), 0.0, tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[:, None]
        inside = (column < WIDTH) | (WIDTH % COLUMNS == 0)
        if order is not None:
            column = tl.load(order + column, inside, -1)
            inside = column >= 0
        x = tl.load(inputs[None, :] + column, inside, 0.0)
        weights = load_weights(factor.weight, source, first, WIDTH, COLUMNS)
        sums = tl.dot(weights.to(x.dtype), x, sums, input_precision="ieee")
        if factor.GATED:
            up_weights = load_weights(factor.up, source, first, WIDTH, COLUMNS)
            up_sums = tl.dot(up_weights.to(x.dtype), x, up_sums, input_precision="ieee")
    result = _finish(sums, up_sums, factor, source[:, None])
    tl.store(targets[None, :] + output[:, None], result, wanted[None, :] & (output < outputs)[:, None])


@triton.jit
def _finish(sums: tl.tensor, up_sums: tl.tensor, factor: Factor, source: tl.tensor) -> tl.tensor:
    if factor.bias is not None:
        sums += tl.load(factor.bias + source).to(tl.float32)
    if factor.up_bias is not None:
        up_sums += tl.load(factor.up_bias + source).to(tl.float32)
    if factor.GATED:
        sums = silu(sums) * up_sums
    return sums
