"""Kernels that treat each token alone: norms, activations, scaling, the shared expert's gate, and gathers."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Norm
from tgi_backends.ops.triton.activations import apply_activation, soft_capped
from tgi_backends.ops.triton.launch import ceil_div, fit_tile, power_of_two
from tgi_backends.specs.model import Activation


def add_norm(residual: Tensor, delta: Tensor | None, norm: Norm, out: Tensor) -> None:
    count, width = out.shape
    rows, columns = fit_tile(width, power_of_two(width), 1024)
    _add_norm[(ceil_div(count, rows),)](
        residual,
        residual.stride(0),
        delta,
        0 if delta is None else delta.stride(0),
        norm.weight,
        norm.bias,
        float(norm.eps),
        norm.centred,
        out,
        out.stride(0),
        count,
        width,
        rows,
        columns,
        num_warps=min(max(columns // 512, 4), 16),
    )


def activate(halves: Sequence[Tensor], activation: Activation, out: Tensor) -> None:
    """out = activation(halves[0]), times `halves[1]` if there is one. They share a stride; `out` may be the first."""
    grid, shape = tile_over(out)
    x, up = halves if len(halves) == 2 else (halves[0], None)
    _activate[grid](x, up, x.stride(0), activation, out, out.stride(0), *shape)


def scale(x: Tensor, factor: float, soft_cap: float | None, clip: float | None) -> None:
    grid, shape = tile_over(x)
    _scale[grid](x, x.stride(0), float(factor), float(soft_cap or 0), float(clip or 0), *shape)


def add_gated(x: Tensor, gate_logits: Tensor | None, out: Tensor) -> None:
    grid, shape = tile_over(out)
    gate_stride = 0 if gate_logits is None else gate_logits.stride(0)
    _add_gated[grid](x, x.stride(0), gate_logits, gate_stride, out, out.stride(0), *shape)


def take_rows(x: Tensor, rows: Tensor, out: Tensor) -> None:
    grid, shape = tile_over(out)
    _take_rows[grid](x, x.stride(0), rows, out, out.stride(0), *shape)


def take_columns(x: Tensor, columns: Tensor, out: Tensor) -> None:
    """The contiguous out = x[:, columns], with zeros for those that are -1."""
    grid, shape = tile_over(out)
    _take_columns[grid](x, x.stride(0), columns, out, *shape)


def tile_over(out: Tensor, elements: int = 1024) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    """The grid that covers `out`, and the arguments of `locate_tile`."""
    count, width = out.shape
    rows, columns = fit_tile(width, 1024, elements)
    return (ceil_div(count, rows), ceil_div(width, columns)), (count, width, rows, columns)


@triton.jit
def locate_tile(count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    residual: tl.tensor,
    residual_stride: tl.tensor,
    delta: tl.tensor,
    delta_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    x = tl.load(residual + row * residual_stride + column, inside, 0.0)
    gain = tl.load(weight + column, column < WIDTH)
    if delta is not None:
        added = tl.load(delta + row * delta_stride + column, inside, 0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.store(residual + row * residual_stride + column, x, inside)
    wide = x.to(tl.float32)
    if CENTRED:
        wide = tl.where(inside, wide - tl.sum(wide, 1)[:, None] / WIDTH, 0.0)
    result = wide * tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None] * gain
    if bias is not None:
        result += tl.load(bias + column, column < WIDTH)
    tl.store(out + row * out_stride + column, result, inside)


@triton.jit(do_not_specialize=["count"])
def _activate(
    x: tl.tensor,
    up: tl.tensor,
    stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    result = apply_activation(tl.load(x + row * stride + column, inside).to(tl.float32), ACTIVATION)
    if up is not None:
        result *= tl.load(up + row * stride + column, inside).to(tl.float32)
    tl.store(out + row * out_stride + column, result, inside)


@triton.jit(do_not_specialize=["count"])
def _scale(
    x: tl.tensor,
    stride: tl.tensor,
    factor: tl.tensor,
    CAP: tl.constexpr,
    CLIP: tl.constexpr,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    address = x + row * stride + column
    result = soft_capped(tl.load(address, inside).to(tl.float32) * factor, CAP)
    if CLIP > 0:
        result = tl.where(result > CLIP, CLIP, tl.where(result < -CLIP, -CLIP, result))  # which keeps a NaN
    tl.store(address, result, inside)


@triton.jit(do_not_specialize=["gate_logits", "gate_stride", "count"])
def _add_gated(
    x: tl.tensor,
    stride: tl.tensor,
    gate_logits: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    added = tl.load(x + row * stride + column, inside).to(tl.float32)
    if gate_logits is not None:
        added *= tl.sigmoid(tl.load(gate_logits + row * gate_stride, row < count))
    target = out + row * out_stride + column
    tl.store(target, tl.load(target, inside).to(tl.float32) + added, inside)


@triton.jit(do_not_specialize=["sources", "count"])
def _take_rows(
    x: tl.tensor,
    stride: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    source = tl.load(sources + row, row < count, 0).to(tl.int64)
    tl.store(out + row * out_stride + column, tl.load(x + source * stride + column, inside), inside)


@triton.jit(do_not_specialize=["count"])
def _take_columns(
    x: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    source = tl.load(columns + column, column < WIDTH, -1)
    tl.store(out + row * WIDTH + column, tl.load(x + row * stride + source, inside & (source >= 0), 0.0), inside)
