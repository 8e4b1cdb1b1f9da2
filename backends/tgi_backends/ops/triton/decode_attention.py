"""Attention for sequences of one row. Long ones are split among programs, whose results a second kernel merges."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Heads, Step
from tgi_backends.ops.triton.kv_cache import CacheView
from tgi_backends.ops.triton.launch import Gpu, power_of_two
from tgi_backends.ops.triton.online_softmax import Queries, accumulate, finish_softmax, start_softmax

_MOST_SPLITS = 64
_PROGRAMS_PER_MULTIPROCESSOR = 16
# Once the batch alone fills the card, a split only pays for a sequence that is much longer than the others.
_SHORTEST_SPLIT_WHEN_BUSY = 512


def attend_decoding(
    qkv: Tensor,
    step: Step,
    cache: CacheView,
    heads: Heads,
    slopes: Tensor | None,
    window: int | None,
    out: Tensor,
    gpu: Gpu,
) -> None:
    """Attend for the first `step.decode_count` sequences. The grid depends on their number alone, not their lengths."""
    count = step.decode_count
    channels = max(power_of_two(heads.size), 16)
    keys = min(max((16 << 10) // (channels * qkv.element_size()), 16), 64)
    programs = count * heads.kv
    splits = min(max(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // programs, 1), _MOST_SPLITS)
    shortest = _SHORTEST_SPLIT_WHEN_BUSY if programs >= gpu.multiprocessors else keys
    parts = torch.empty(count, heads.query, splits, heads.size, dtype=torch.float32, device=out.device)
    log_totals = torch.empty(count, heads.query, splits, dtype=torch.float32, device=out.device)
    shared = (step.cache_lengths, parts, log_totals, out, out.stride(0), splits, shortest, heads.query, window, keys)
    _attend_decoding[(count, heads.kv, splits)](
        qkv,
        qkv.stride(0),
        step.table_rows,
        step.slot_table,
        step.slot_table.stride(0),
        cache,
        slopes,
        *shared,
        heads.group,
        heads.offset,
        max(power_of_two(heads.group), 16),
        channels,
        num_stages=3 if qkv.element_size() == 2 else 1,
    )
    # With one split the grid is empty: nothing runs, but the kernel is compiled before a smaller batch needs it.
    _merge_splits[(count if splits > 1 else 0, heads.query)](*shared, heads.size, _MOST_SPLITS, channels)


@triton.jit
def _plan_splits(
    length: tl.tensor, splits: tl.tensor, shortest: tl.tensor, WINDOW: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """How many entries the query sees, and how many of them go to each split: a whole number of blocks."""
    visible = length if WINDOW is None else tl.minimum(length, WINDOW)
    return visible, tl.maximum((visible + splits * KEYS - 1) // (splits * KEYS) * KEYS, shortest)


@triton.jit(do_not_specialize=["table_rows", "slot_table", "table_stride", "cache_lengths", "splits", "shortest"])
def _attend_decoding(
    qkv: tl.tensor,
    stride: tl.tensor,
    table_rows: tl.tensor,
    slot_table: tl.tensor,
    table_stride: tl.tensor,
    cache: CacheView,
    slopes: tl.tensor,
    cache_lengths: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    splits: tl.tensor,
    shortest: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program reads one split of one KV head, once, for all of its query heads."""
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length = tl.load(cache_lengths + row)
    slots = slot_table + tl.load(table_rows + row).to(tl.int64) * table_stride
    visible, span = _plan_splits(length, splits, shortest, WINDOW, KEYS)
    if split * span < visible:
        member = tl.arange(0, QUERIES)[:, None]
        head = kv_head * GROUP + member - OFFSET
        channel = tl.arange(0, CHANNELS)[None, :]
        is_ours = (member < GROUP) & (head >= 0) & (head < HEADS)
        inside = is_ours & (channel < cache.SIZE)
        queries = Queries(
            tl.load(qkv + row * stride + head * cache.SIZE + channel, inside, 0.0),
            tl.full((QUERIES, 1), -1, tl.int32) + length,
            tl.where(is_ours, head, 0),
            kv_head,
            slots,
        )
        begin = length - visible + split * span
        end = tl.minimum(begin + span, length)
        state = accumulate(start_softmax(QUERIES, CHANNELS), queries, cache, slopes, begin, end, None, KEYS, True)
        result = finish_softmax(state, cache)
        if visible <= span:
            tl.store(out + row * out_stride + head * cache.SIZE + channel, result, inside)
        else:
            part = (row * HEADS + head) * splits + split
            tl.store(parts + part * cache.SIZE + channel, result, inside)
            tl.store(log_totals + part, (state[1] + tl.log2(state[2]))[:, None], is_ours)


@triton.jit(do_not_specialize=["cache_lengths", "splits", "shortest"])
def _merge_splits(
    cache_lengths: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    splits: tl.tensor,
    shortest: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    visible, span = _plan_splits(tl.load(cache_lengths + row), splits, shortest, WINDOW, KEYS)
    if visible > span:
        split, channel = tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
        used = split * span < visible
        part = (row * HEADS + head) * splits + split
        log_total = tl.load(log_totals + part, used, float("-inf"))
        results = tl.load(parts + part[:, None] * SIZE + channel[None, :], used[:, None] & (channel < SIZE), 0.0)
        weights = tl.exp2(log_total - tl.max(log_total))
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + row * out_stride + head * SIZE + channel, merged, channel < SIZE)
