"""An MoE layer in four launches, however many experts it has: route, two grouped matmuls, and a weighted sum.

A "pair" is one token's use of one expert, numbered `token x top_k + place`.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton import fp8
from tgi_backends.ops.triton.launch import Gpu, ceil_div, fit_tile, power_of_two
from tgi_backends.ops.triton.matmul_kernels import Tiles, multiply_tile, plan_tiles
from tgi_backends.ops.triton.rowwise import activate, locate_tile, tile_over
from tgi_backends.ops.triton.tiling import MANY_ROWS, choose_tiling, row_class, split
from tgi_backends.ops.triton.weights import Factor
from tgi_backends.ops.triton.workspace import Workspace


class Experts(NamedTuple):
    """The matrices of all experts, one below the other."""

    gated: Factor
    down: Factor
    up: Factor | None = None  # if its columns are in another order than the gate's; `gated` is then the gate alone


def mix_experts(
    x: Tensor,
    router_logits: Tensor,
    experts: Experts,
    top_k: int,
    normalise: bool,
    out: Tensor,
    gpu: Gpu,
    workspace: Workspace,
) -> None:
    count, expert_count = router_logits.shape
    if not count:
        return
    loads = workspace.take("expert loads", torch.int32, expert_count).zero_()
    queues = workspace.take("expert queues", torch.int32, expert_count, count)
    shares = workspace.take("expert shares", torch.float32, count, top_k)
    rows, columns = fit_tile(expert_count, power_of_two(expert_count), 512)
    _route[(ceil_div(count, rows),)](
        router_logits,
        router_logits.stride(0),
        loads,
        queues,
        shares,
        count,
        expert_count,
        top_k,
        normalise,
        rows,
        columns,
    )
    pairs, inner_width = count * top_k, len(experts.gated.weight.data) // expert_count
    inner = workspace.take("expert inner", x.dtype, pairs, inner_width)
    results = workspace.take("expert results", x.dtype, pairs, out.shape[1])
    multiply = partial(_multiply_pairs, loads, queues, gpu, workspace)
    if experts.up is None:
        multiply(x, experts.gated, inner)
    else:
        gate, up = workspace.take("gate and up", x.dtype, pairs, 2 * inner_width).chunk(2, dim=1)
        multiply(x, experts.gated, gate)
        multiply(x, experts.up, up)
        activate((gate, up), "silu", inner)
    multiply(inner, experts.down, results)
    grid, shape = tile_over(out)
    _sum_pairs[grid](results, shares, top_k, out, out.stride(0), *shape)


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


@triton.jit(do_not_specialize=["router_logits", "count"])
def _route(
    router_logits: tl.tensor,
    stride: tl.tensor,
    loads: tl.tensor,
    queues: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Append each pair to its expert's queue. Their order there varies, but no result depends on it."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    expert = tl.arange(0, COLUMNS)[None, :]
    inside = row < count
    logits = tl.load(router_logits + tl.minimum(row, count - 1)[:, None] * stride + expert, expert < EXPERTS, 0.0)
    logits = tl.where(expert < EXPERTS, logits, float("-inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    # Even a row of NaN must choose experts that exist, each once, or it would write outside the queues.
    remaining = tl.where(expert < EXPERTS, tl.where(weights >= 0, weights, 0.0), -1.0)
    places = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for place in range(TOP_K):
        best = tl.min(tl.where(remaining == tl.max(remaining, 1)[:, None], expert, COLUMNS), 1)[:, None]
        places = tl.where(expert == best, place, places)
        remaining = tl.where(expert == best, -1.0, remaining)

    chosen = (places >= 0) & inside[:, None]
    total = tl.sum(tl.where(places >= 0, weights, 0.0) if NORMALISE else weights, 1)
    pair = row[:, None] * TOP_K + places
    tl.store(shares + pair, weights / total[:, None], chosen)
    position = tl.atomic_add(loads + tl.broadcast_to(expert, (ROWS, COLUMNS)), 1, chosen, sem="relaxed")
    tl.store(queues + expert.to(tl.int64) * count + position, pair, chosen)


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
        total += tl.load(shares + pair, row < count) * tl.load(results + pair * WIDTH + column, inside).to(tl.float32)
    tl.store(out + row * out_stride + column, total, inside)
