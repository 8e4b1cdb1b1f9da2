"""Picks each token's experts, and appends it to their queues. `Routing` in ops/interface.py gives the rules.

A "pair" is one token's use of one expert, numbered `token x top_k + place`.
"""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Routing
from tgi_backends.ops.triton.launch import ceil_div, fit_tile, power_of_two

# Experts are picked by rank. Ranks are clamped to this, so that a dropped expert comes after any other, and before
# the -inf of one that is taken or does not exist.
_MOST_RANK = tl.constexpr(1e30)
_DROPPED = tl.constexpr(-3e30)


def route(router_logits: Tensor, routing: Routing, loads: Tensor, queues: Tensor, shares: Tensor) -> None:
    """Fill `queues` with each expert's pairs, `loads` with their number, and `shares` with each pair's weight."""
    count, experts = router_logits.shape
    is_grouped = routing.groups_kept < routing.groups and routing.scoring != "sparsemixer"
    groups = routing.groups if is_grouped else 1
    group_columns = power_of_two(experts // groups)
    width = power_of_two(groups) * group_columns
    rows, columns = fit_tile(width, width, 512)
    _route[(ceil_div(count, rows),)](
        router_logits,
        router_logits.stride(0),
        routing.correction,
        float(routing.scale),
        float(routing.jitter),
        loads.zero_(),
        queues,
        shares,
        count,
        routing.top_k,
        routing.scoring,
        routing.normalise,
        groups,
        routing.groups_kept,
        experts // groups,
        group_columns,
        rows,
        columns,
    )


@triton.jit(do_not_specialize=["router_logits", "count"])
def _route(
    router_logits: tl.tensor,
    stride: tl.tensor,
    correction: tl.tensor,
    scale: tl.tensor,
    jitter: tl.tensor,
    loads: tl.tensor,
    queues: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_KEPT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each group is padded to `GROUP_COLUMNS`. The order in a queue varies, but no result depends on it."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    group, member = column // GROUP_COLUMNS, column % GROUP_COLUMNS
    expert, exists = group * GROUP_SIZE + member, (group < GROUPS) & (member < GROUP_SIZE)
    logits = tl.load(router_logits + tl.minimum(row, count - 1) * stride + expert, exists, float("-inf"))
    if SCORING == "sparsemixer":
        places = _pick(_rank(logits, exists), TOP_K)
        weights = _sparsemixer_weights(logits, places, jitter, TOP_K)
    else:
        if SCORING == "softmax":
            scores = tl.exp(logits - tl.max(logits, 1)[:, None])
            scores /= tl.sum(scores, 1)[:, None]
        else:
            scores = tl.sigmoid(logits)
        # Logits rank as their scores do, but do not tie where a sigmoid saturates.
        ranks = _rank(logits if correction is None else scores + tl.load(correction + expert, exists, 0.0), exists)
        if GROUPS > 1:
            is_kept = _keep_groups(ranks, 1 if correction is None else 2, GROUPS_KEPT, GROUP_COLUMNS)
            ranks = tl.where(is_kept, ranks, tl.minimum(ranks, _DROPPED))
        places = _pick(ranks, TOP_K)
        if NORMALISE:
            scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 1)[:, None] + 1e-20
        weights = scores * scale

    chosen, pair = (places >= 0) & (row < count), row * TOP_K + places
    tl.store(shares + pair, weights, chosen)
    position = tl.atomic_add(loads + tl.broadcast_to(expert, (ROWS, COLUMNS)), 1, chosen, sem="relaxed")
    tl.store(queues + expert.to(tl.int64) * count + position, pair, chosen)


@triton.jit
def _rank(values: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Even a row of NaN must pick experts that exist, each once, or it would write outside the queues.

    A NaN comes first, so that it reaches the token's result and its request fails.
    """
    return tl.where(exists, tl.where(values < _MOST_RANK, tl.maximum(values, -_MOST_RANK), _MOST_RANK), float("-inf"))


@triton.jit
def _pick(ranks: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each column's place among its row's best `COUNT`, or -1."""
    column = tl.arange(0, ranks.shape[1])[None, :]
    places = tl.full(ranks.shape, -1, tl.int32)
    for place in range(COUNT):
        best = tl.min(tl.where(ranks == tl.max(ranks, 1)[:, None], column, ranks.shape[1]), 1)[:, None]
        places = tl.where(column == best, place, places)
        ranks = tl.where(column == best, float("-inf"), ranks)
    return places


@triton.jit
def _keep_groups(ranks: tl.tensor, COUNTED: tl.constexpr, KEPT: tl.constexpr, GROUP_COLUMNS: tl.constexpr) -> tl.tensor:
    """Whether each column's group is among the best `KEPT`, going by the sum of a group's best `COUNTED` ranks."""
    ROWS: tl.constexpr = ranks.shape[0]
    GROUPS: tl.constexpr = ranks.shape[1] // GROUP_COLUMNS
    grouped = tl.reshape(ranks, (ROWS * GROUPS, GROUP_COLUMNS))
    merits = tl.sum(tl.where(_pick(grouped, COUNTED) >= 0, grouped, 0.0), 1)
    places = _pick(tl.reshape(merits, (ROWS, GROUPS)), KEPT)
    return tl.reshape(tl.broadcast_to(places[:, :, None], (ROWS, GROUPS, GROUP_COLUMNS)), ranks.shape) >= 0


@triton.jit
def _sparsemixer_weights(logits: tl.tensor, places: tl.tensor, jitter: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    weights = tl.zeros_like(logits)
    for place in range(TOP_K):
        best = tl.sum(tl.where(places == place, logits, 0.0), 1)[:, None]
        is_far = best - logits > 2 * jitter * tl.maximum(tl.abs(logits), best)
        is_taken = (places >= 0) & (places < place)
        total = tl.sum(tl.exp(tl.where(is_far | is_taken, float("-inf"), logits - best)), 1)[:, None]
        weights = tl.where(places == place, 1 / total, weights)
    return weights
