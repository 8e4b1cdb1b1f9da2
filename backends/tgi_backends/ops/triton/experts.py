"""A sparse layer in four launches, however many experts it has: route, two grouped products, and a weighted sum.

A "pair" is one row's use of one expert, numbered `row x top_k + place`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton.launch import ceil_div, fit_tile, power_of_two
from tgi_backends.ops.triton.products import Factor, choose_tiling, multiply_tile
from tgi_backends.ops.triton.rowwise import locate_tile, silu_multiply, tile_over


class Experts(NamedTuple):
    """The matrices of all experts, one below the other."""

    gated: Factor
    down: Factor
    up: Factor | None = None  # if it orders its inputs otherwise than the gate, which is then all of `gated`


def mix_experts(x: Tensor, router_logits: Tensor, experts: Experts, top_k: int, normalise: bool, out: Tensor) -> None:
    count, expert_count = router_logits.shape
    loads = torch.zeros(expert_count, dtype=torch.int32, device=x.device)
    queues = torch.empty(expert_count, count, dtype=torch.int32, device=x.device)
    shares = torch.empty(count, top_k, dtype=torch.float32, device=x.device)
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
    inner = x.new_empty(count * top_k, experts.gated.weight.data.shape[0] // expert_count)
    results = x.new_empty(count * top_k, out.shape[1])
    if experts.up is None:
        _multiply_pairs(x, top_k, experts.gated, loads, queues, inner)
    else:
        gate_up = x.new_empty(len(inner), 2 * inner.shape[1])
        for factor, half in zip((experts.gated, experts.up), gate_up.chunk(2, dim=1), strict=True):
            _multiply_pairs(x, top_k, factor, loads, queues, half)
        silu_multiply(gate_up, inner)
    _multiply_pairs(inner, 1, experts.down, loads, queues, results)
    grid, shape = tile_over(out)
    _sum_pairs[grid](results, shares, top_k, out, out.stride(0), *shape)


def _multiply_pairs(x: Tensor, pairs_per_row: int, factor: Factor, loads: Tensor, queues: Tensor, out: Tensor) -> None:
    (pairs, outputs), (expert_count, count) = out.shape, queues.shape
    # By the step's rows rather than an expert's, so that the sizes which warm up other products warm up this one.
    tiling = choose_tiling(count, x, factor)
    most_tiles = pairs // tiling.rows + min(expert_count, pairs)
    _multiply_grouped[(most_tiles, ceil_div(outputs, tiling.outputs))](
        x,
        x.stride(0),
        factor,
        loads,
        queues,
        out,
        out.stride(0),
        count,
        outputs,
        pairs_per_row,
        expert_count,
        power_of_two(expert_count),
        x.shape[1] if factor.weight.order is None else factor.weight.order.shape[1],
        *tiling[:3],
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
    factor: Factor,
    loads: tl.tensor,
    queues: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The queues are cut into tiles, expert after expert. The grid allows for the most that there can be."""
    each = tl.arange(0, EXPERTS_PADDED)
    tiles = (tl.load(loads + each, each < EXPERTS, 0) + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32)).to(tl.int64)
    if expert < EXPERTS:
        position = (tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        wanted = position < tl.load(loads + expert)
        pair = tl.load(queues + expert * count + position, wanted, 0).to(tl.int64)
        inputs, targets = x + pair // PAIRS_PER_ROW * stride, out + pair * out_stride
        order = None if factor.weight.order is None else factor.weight.order + expert * WIDTH
        multiply_tile(inputs, order, factor, expert * outputs, targets, wanted, outputs, WIDTH, OUTPUTS, COLUMNS)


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
