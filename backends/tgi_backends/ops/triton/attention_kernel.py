"""The paged attention kernel. A step launches it with small tiles for decoding, and large ones for prompts.

A tile of queries may be split along the keys, as in flash decoding. An item is a whole tile or one such split.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton.attention_work import Item, Sequences, Tiling, describe_item, fair_share, find_sequence
from tgi_backends.ops.triton.flash_prompts import Staging, stage_prompts
from tgi_backends.ops.triton.kv_cache import CacheView
from tgi_backends.ops.triton.latent import load_rotary_queries
from tgi_backends.ops.triton.online_softmax import (
    Queries,
    Scoring,
    accumulate,
    add_sinks,
    finish_softmax,
    start_softmax,
)


class Parts(NamedTuple):
    """Where the splits of a tile leave their results for the last of them to merge."""

    results: Tensor  # float32 [KV heads, parts, queries, head size]
    log_totals: Tensor  # float32 [KV heads, parts, queries]
    arrivals: Tensor  # int32 [KV heads, parts], zero between launches


@triton.jit(
    do_not_specialize=["row_starts", "cache_lengths", "table_rows", "slot_table", "table_stride", "count", "shares"]
)
def paged_attention(
    qkv: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    row_starts: tl.tensor,
    cache_lengths: tl.tensor,
    table_rows: tl.tensor,
    slot_table: tl.tensor,
    table_stride: tl.tensor,
    count: tl.tensor,
    shares: tl.tensor,
    cache: CacheView,
    scoring: Scoring,
    parts: Parts,
    staging: Staging,
    tiling: Tiling,
) -> None:
    """The grid is KV heads by any number of programs, which take the items in turn."""
    first_staged, staged = 0, 0
    if staging is not None:
        first_staged, staged = stage_prompts(
            row_starts, cache_lengths, count, table_rows, slot_table, table_stride, cache, staging, tiling
        )
    sequences = Sequences(row_starts, cache_lengths, count, first_staged, staged)
    share = fair_share(sequences, shares, tiling)
    index = tl.program_id(1)
    items = index + 1
    while index < items:
        sequence, items_before, parts_before, items = find_sequence(index, sequences, share, tiling)
        if index < items:
            item = describe_item(index - items_before, sequence, parts_before, sequences, share, tiling)
            first_token = tl.load(row_starts + sequence)
            tokens = tl.load(row_starts + sequence + 1) - first_token
            cached = tl.load(cache_lengths + sequence) - tokens
            slots = slot_table + tl.load(table_rows + sequence).to(tl.int64) * table_stride
            source = qkv + first_token.to(tl.int64) * stride
            result, log_total = _attend_item(
                item, source, stride, first_token, tokens, cached, slots, cache, scoring, tiling
            )

            target = out + first_token.to(tl.int64) * out_stride
            if item.splits == 1:
                _store_queries(result, item.tile * tiling.QUERIES, tokens, target, out_stride, cache, tiling)
            else:
                first_part = tl.program_id(0) * 2 * shares + item.first_part
                if _hand_in(result, log_total, item, first_part, tokens, parts, cache, tiling):
                    _merge(item, first_part, tokens, parts, target, out_stride, cache, tiling)
        index += tl.num_programs(1)


@triton.jit
def _locate(query: tl.tensor, tokens: tl.tensor, tiling: Tiling) -> tl.tuple:
    """The token and the head of a sequence's queries for this program's KV head, and whether they exist."""
    token = query // tiling.GROUP
    head = tl.program_id(0) * tiling.GROUP + query % tiling.GROUP - tiling.OFFSET
    return token, head, (token < tokens) & (head >= 0) & (head < tiling.HEADS)


@triton.jit
def _attend_item(
    item: Item,
    source: tl.tensor,
    stride: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    cached: tl.tensor,
    slots: tl.tensor,
    cache: CacheView,
    scoring: Scoring,
    tiling: Tiling,
) -> tl.tuple:
    KEYS: tl.constexpr = tiling.KEYS
    first_query = item.tile * tiling.QUERIES
    token, head, exists = _locate(first_query + tl.arange(0, tiling.QUERIES)[:, None], tokens, tiling)
    channel = tl.arange(0, tiling.CHANNELS)[None, :]
    rows = source + token.to(tl.int64) * stride
    address = rows + head * cache.SIZE + channel
    first_keys, end_keys = 0, 0
    if scoring.visible is not None:
        ranges = scoring.visible + (first_token + tl.minimum(token, tokens - 1)) * scoring.VISIBLE_STRIDE
        first_keys, end_keys = tl.load(ranges), tl.load(ranges + 1)
    queries = Queries(
        tl.load(address, exists & (channel < cache.SIZE), 0.0),
        cached + tl.minimum(token, tokens - 1),
        tl.where(exists, head, 0),
        tl.program_id(0),
        slots,
        load_rotary_queries(rows, head, exists, cache, tiling.HEADS) if cache.ROTARY else 0,
        first_keys,
        end_keys,
    )

    earliest = cached + first_query // tiling.GROUP
    if scoring.CHUNK:
        tile_begin = earliest // scoring.CHUNK * scoring.CHUNK
    else:
        tile_begin = tl.maximum(earliest + 1 - tiling.WINDOW, 0) if tiling.WINDOW else 0
    tile_end = cached + tl.minimum((first_query + (tiling.QUERIES - 1)) // tiling.GROUP + 1, tokens)
    if scoring.visible is not None:
        tile_begin, tile_end = tl.maximum(tl.min(first_keys), tile_begin), tl.max(end_keys)
    span = (tile_end - tile_begin + item.splits * KEYS - 1) // (item.splits * KEYS) * KEYS
    begin = tile_begin + item.split * span
    end = tl.minimum(begin + span, tile_end)

    state = start_softmax(tiling.QUERIES, tiling.CHANNELS)
    if scoring.sinks is not None:
        state = add_sinks(state, queries, scoring, item.split == 0)
    if scoring.visible is None and not tiling.SHORT and not tiling.WINDOW:
        edge = tl.maximum(tl.minimum(earliest + 1, end) // KEYS * KEYS, begin)
        state = accumulate(state, queries, cache, scoring, begin, edge, tiling.WINDOW, KEYS, MASKED=False)
        begin = edge
    state = accumulate(state, queries, cache, scoring, begin, end, tiling.WINDOW, KEYS, MASKED=True)
    return finish_softmax(state, cache)


@triton.jit
def _store_queries(
    result: tl.tensor,
    first_query: tl.tensor,
    tokens: tl.tensor,
    target: tl.tensor,
    stride: tl.tensor,
    cache: CacheView,
    tiling: Tiling,
) -> None:
    token, head, exists = _locate(first_query + tl.arange(0, result.shape[0])[:, None], tokens, tiling)
    channel = tl.arange(0, tiling.CHANNELS)[None, :]
    address = target + token.to(tl.int64) * stride + head * cache.SIZE + channel
    tl.store(address, result, exists & (channel < cache.SIZE))


@triton.jit
def _hand_in(
    result: tl.tensor,
    log_total: tl.tensor,
    item: Item,
    first_part: tl.tensor,
    tokens: tl.tensor,
    parts: Parts,
    cache: CacheView,
    tiling: Tiling,
) -> tl.tensor:
    """Store one split's result, and tell whether all of the tile's are now there."""
    query, channel = tl.arange(0, tiling.QUERIES), tl.arange(0, tiling.CHANNELS)[None, :]
    exists = item.tile * tiling.QUERIES + query < tokens * tiling.GROUP
    place = (first_part + item.split) * tiling.QUERIES + query
    tl.store(parts.results + place[:, None] * cache.SIZE + channel, result, exists[:, None] & (channel < cache.SIZE))
    tl.store(parts.log_totals + place, log_total, exists)
    # One thread does the atomic. The barriers make its release cover the others' stores, and its acquire their loads.
    tl.debug_barrier()
    arrived = tl.atomic_add(parts.arrivals + first_part, 1, sem="acq_rel", scope="gpu")
    tl.debug_barrier()
    return arrived == item.splits - 1


@triton.jit
def _merge(
    item: Item,
    first_part: tl.tensor,
    tokens: tl.tensor,
    parts: Parts,
    target: tl.tensor,
    stride: tl.tensor,
    cache: CacheView,
    tiling: Tiling,
) -> None:
    """Average the splits' results, weighted by their softmax sums. Several are loaded at once, to hide latency."""
    QUERIES: tl.constexpr = 4 if tiling.SHORT else 16
    SPLITS: tl.constexpr = 8 if tiling.SHORT else 4
    tl.store(parts.arrivals + first_part, 0)
    channel = tl.arange(0, tiling.CHANNELS)[None, None, :]
    present = tl.minimum(tokens * tiling.GROUP - item.tile * tiling.QUERIES, tiling.QUERIES)
    for first_query in range(0, present, QUERIES):
        query = first_query + tl.arange(0, QUERIES)[None, :]
        weighted, best, total = start_softmax(QUERIES, tiling.CHANNELS)
        for first_split in range(0, item.splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[:, None]
            place = (first_part + split) * tiling.QUERIES + query
            exists = (split < item.splits) & (query < present)
            # ".cg" reads past this multiprocessor's own cache, which does not see what others write.
            log_totals = tl.load(parts.log_totals + place, exists, -1e30, cache_modifier=".cg")
            address = parts.results + place[:, :, None] * cache.SIZE + channel
            results = tl.load(address, exists[:, :, None] & (channel < cache.SIZE), 0.0, cache_modifier=".cg")
            new_best = tl.maximum(best, tl.max(log_totals, 0))
            weights, decay = tl.exp2(log_totals - new_best[None, :]), tl.exp2(best - new_best)
            weighted = weighted * decay[:, None] + tl.sum(results * weights[:, :, None], 0)
            best, total = new_best, total * decay + tl.sum(weights, 0)
        merged = weighted * (1 / total)[:, None]
        _store_queries(merged, item.tile * tiling.QUERIES + first_query, tokens, target, stride, cache, tiling)
