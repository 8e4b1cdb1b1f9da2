"""An MoE layer in four launches, however many experts it has: route, two grouped matmuls, and a weighted sum.

A "pair" is one token's use of one expert, numbered `token x top_k + place`.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import ExpertBiases, Routing
from tgi_backends.ops.triton import fp8
from tgi_backends.ops.triton.activations import clamped_swiglu
from tgi_backends.ops.triton.launch import Gpu, ceil_div, power_of_two
from tgi_backends.ops.triton.matmul_kernels import Tiles, multiply_tile, plan_tiles
from tgi_backends.ops.triton.routing import route
from tgi_backends.ops.triton.rowwise import activate, locate_tile, tile_over
from tgi_backends.ops.triton.tiling import MANY_ROWS, choose_tiling, row_class, split
from tgi_backends.ops.triton.weights import Factor, Weight, gated
from tgi_backends.ops.triton.workspace import Workspace
from tgi_backends.specs.model import ClampedSwiglu


class Experts(NamedTuple):
    """The matrices of all experts, one below the other."""

    gated: Factor
    down: Factor
    up: Factor | None = None  # if its columns are in another order than the gate's; `gated` is then the gate alone
    clamp: ClampedSwiglu | None = None  # still to be applied, where there is an `up`


def join_experts(
    gate: Weight, up: Weight, down: Weight, biases: ExpertBiases | None, clamp: ClampedSwiglu | None, fused: bool
) -> Experts:
    gate_bias, up_bias, down_bias = (
        [bias.contiguous().flatten() for bias in (biases.gate, biases.up, biases.down)] if biases else [None] * 3
    )
    if not fused:
        return Experts(Factor(gate, gate_bias), Factor(down, down_bias), Factor(up, up_bias), clamp)
    factor = gated(gate, up, "silu", gate_bias, up_bias)
    if clamp:
        factor = factor._replace(ALPHA=tl.constexpr(float(clamp.alpha)), LIMIT=tl.constexpr(float(clamp.limit)))
    return Experts(factor, Factor(down, down_bias))


def mix_experts(
    x: Tensor, router_logits: Tensor, experts: Experts, routing: Routing, out: Tensor, gpu: Gpu, workspace: Workspace
) -> None:
    (count, expert_count), top_k = router_logits.shape, routing.top_k
    if not count:
        return
    loads = workspace.take("expert loads", torch.int32, expert_count)
    queues = workspace.take("expert queues", torch.int32, expert_count, count)
    shares = workspace.take("expert shares", torch.float32, count, top_k)
    route(router_logits, routing, loads, queues, shares)
    pairs, inner_width = count * top_k, len(experts.gated.weight.data) // expert_count
    inner = workspace.take("expert inner", x.dtype, pairs, inner_width)
    results = workspace.take("expert results", x.dtype, pairs, out.shape[1])
    if routing.scales_inputs:
        grid, shape = tile_over(results)
        _scale_inputs[grid](x, x.stride(0), shares, top_k, results, *shape)
        x = results  # an expert's output takes the place of its input
    multiply = partial(_multiply_pairs, loads, queues, gpu, workspace)
    if experts.up is None:
        multiply(x, experts.gated, inner)
    else:
        gate, up = workspace.take("gate and up", x.dtype, pairs, 2 * inner_width).chunk(2, dim=1)
        multiply(x, experts.gated, gate)
        multiply(x, experts.up, up)
        if experts.clamp:
            grid, shape = tile_over(inner)
            _clamp_pairs[grid](gate, up, gate.stride(0), *map(float, experts.clamp), inner, *shape)
        else:
            activate((gate, up), "silu", inner)
    multiply(inner, experts.down, results)
    grid, shape = tile_over(out)
    _sum_pairs[grid](results, None if routing.scales_inputs else shares, top_k, out, out.stride(0), *shape)


def _multiply_pairs(
    loads: Tensor, queues: Tensor, gpu: Gpu, workspace: Workspace, x: Tensor, factor: Factor, out: Tensor
) -> None:
    """`x` has a row for each token, or one for each pair."""
    (pairs, outputs), (expert_count, count) = out.shape, queues.shape
    width = x.shape[1] if factor.weight.order is None else factor.weight.order.shape[1]
    x, x_scales = fp8.quantise_rows(x, workspace) if fp8.takes_fp8(factor, out.dtype) else (x, None)
    # Tiled by the step's `row_class`, so that the sizes which warm up other matmuls warm up this one.
    rows = row_class(count)
    most_pairs = rows * (pairs // count)
    busy_load = rows if rows == MANY_ROWS else min(2 * ceil_div(most_pairs, expert_count), rows)
    tiling = choose_tiling(busy_load, width, factor, x.dtype, gpu)
    if rows < MANY_ROWS:
        tiling = split(tiling, min(expert_count, most_pairs), outputs, width, 2 * gpu.multiprocessors)
    grid, tiles = plan_tiles(tiling, pairs // tiling.rows + min(expert_count, pairs), outputs, factor, workspace)
    _multiply_grouped[grid](
        x,
        x.stride(0),
        x_scales,
        factor,
        loads,
        queues,
        out,
        out.stride(0),
        count,
        outputs,
        tiles,
        pairs // len(x),
        expert_count,
        power_of_two(expert_count),
        width,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["count"])
def _scale_inputs(
    x: tl.tensor,
    stride: tl.tensor,
    shares: tl.tensor,
    TOP_K: tl.constexpr,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    inputs = tl.load(x + pair // TOP_K * stride + column, inside).to(tl.float32)
    tl.store(out + pair * WIDTH + column, inputs * tl.load(shares + pair, pair < count), inside)


@triton.jit(do_not_specialize=["count"])
def _clamp_pairs(
    gates: tl.tensor,
    ups: tl.tensor,
    stride: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    gate = tl.load(gates + pair * stride + column, inside).to(tl.float32)
    up = tl.load(ups + pair * stride + column, inside).to(tl.float32)
    tl.store(out + pair * WIDTH + column, clamped_swiglu(gate, up, ALPHA, LIMIT), inside)


@triton.jit(do_not_specialize=["count"])
def _multiply_grouped(
    x: tl.tensor,
    stride: tl.tensor,
    x_scales: tl.tensor,
    factor: Factor,
    loads: tl.tensor,
    queues: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    tiles: Tiles,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The queues are cut into tiles, expert after expert. The grid allows for the most that there can be."""
    each = tl.arange(0, EXPERTS_PADDED)
    tile_counts = (tl.load(loads + each, each < EXPERTS, 0) + tiles.ROWS - 1) // tiles.ROWS
    is_earlier = tl.cumsum(tile_counts, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert < EXPERTS:
        tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tile_counts, 0))
        position = tile * tiles.ROWS + tl.arange(0, tiles.ROWS)
        wanted = position < tl.load(loads + expert)
        pair = tl.load(queues + expert * count + position, wanted, 0).to(tl.int64)
        row, targets = pair // PAIRS_PER_ROW, out + pair * out_stride
        scales = None if x_scales is None else x_scales + row
        order = None if factor.weight.order is None else factor.weight.order + expert * WIDTH
        multiply_tile(x + row * stride, scales, order, factor, expert * outputs, targets, wanted, outputs, tiles, WIDTH)


@triton.jit(do_not_specialize=["count"])
def _sum_pairs(
    results: tl.tensor,
    shares: tl.tensor,
    TOP_K: tl.constexpr,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for place in tl.static_range(TOP_K):
        pair = row * TOP_K + place
        result = tl.load(results + pair * WIDTH + column, inside).to(tl.float32)
        total += result if shares is None else tl.load(shares + pair, row < count) * result
    tl.store(out + row * out_stride + column, total, inside)
