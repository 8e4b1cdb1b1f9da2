"""Hands long prompts to torch's flash attention, in a way that a CUDA graph can replay.

That kernel reads contiguous keys, and starts programs for every sequence that it is told of. So the device picks a run
of a few long prompts, copies their entries out of the cache and writes their bounds. Our kernel serves all the rest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import varlen

from tgi_backends.ops.interface import Heads
from tgi_backends.ops.triton.attention_work import SEQUENCES_PER_LOAD, load_lengths
from tgi_backends.ops.triton.kv_cache import CacheView, load_entries
from tgi_backends.ops.triton.launch import Gpu
from tgi_backends.ops.triton.workspace import Workspace

_STAGING_BYTES = 64 << 20
_MOST_PROMPTS = tl.constexpr(4)
_FEWEST_ROWS = tl.constexpr(128)
_ENTRIES_PER_COPY = tl.constexpr(64)


class Staging(NamedTuple):
    entries: Tensor  # [CAPACITY, 2 x KV heads, head size]
    row_starts: Tensor  # [_MOST_PROMPTS + 1]; the places of missing prompts repeat the last bound
    entry_starts: Tensor  # the same
    CAPACITY: tl.constexpr


def flash_serves(qkv: Tensor, out: Tensor, heads: Heads, slopes: Tensor | None, gpu: Gpu) -> bool:
    is_aligned = not any(n % 8 for x in (qkv, out) for n in (heads.size, x.stride(0), x.storage_offset()))
    return (
        hasattr(varlen, "varlen_attn_out")  # torch 2.11 cannot write into a given tensor
        and gpu.capability >= 80
        and qkv.element_size() == 2
        and slopes is None
        and (heads.offset, heads.query) == (0, heads.kv * heads.group)
        and is_aligned
    )


def take_staging(workspace: Workspace, heads: Heads, dtype: torch.dtype) -> Staging:
    capacity = _STAGING_BYTES // (2 * heads.kv * heads.size * dtype.itemsize)
    return Staging(
        workspace.take("flash entries", dtype, capacity, 2 * heads.kv, heads.size),
        workspace.take("flash row starts", torch.int32, _MOST_PROMPTS.value + 1),
        workspace.take("flash entry starts", torch.int32, _MOST_PROMPTS.value + 1),
        tl.constexpr(capacity),
    )


def attend_staged(qkv: Tensor, staging: Staging, heads: Heads, window: int | None, out: Tensor) -> None:
    """Only the staged prompts' rows of `out` are written."""
    varlen.varlen_attn_out(
        out.unflatten(1, (heads.query, heads.size)),
        qkv[:, : heads.query * heads.size].unflatten(1, (heads.query, heads.size)),
        staging.entries[:, : heads.kv],
        staging.entries[:, heads.kv :],
        staging.row_starts,
        staging.entry_starts,
        len(qkv),
        len(staging.entries),
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
    )


@triton.jit
def stage_prompts(
    row_starts: tl.tensor,
    cache_lengths: tl.tensor,
    count: tl.tensor,
    table_rows: tl.tensor,
    slot_table: tl.tensor,
    table_stride: tl.tensor,
    cache: CacheView,
    staging: Staging,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Do this program's share of the copying. Gives the first staged sequence, and how many there are."""
    first = count
    for start in range(0, count, SEQUENCES_PER_LOAD):
        sequence = start + tl.arange(0, SEQUENCES_PER_LOAD)
        rows, length = load_lengths(row_starts, cache_lengths, count, sequence)
        suits = (rows >= _FEWEST_ROWS) & (length <= staging.CAPACITY)
        first = tl.minimum(first, tl.min(tl.where(suits, sequence, count)))

    nth = tl.arange(0, 2 * _MOST_PROMPTS)
    run_rows, lengths = load_lengths(row_starts, cache_lengths, count, first + nth)
    fits = (run_rows >= _FEWEST_ROWS) & (tl.cumsum(lengths, 0) <= staging.CAPACITY)
    staged = tl.min(tl.where(fits, _MOST_PROMPTS, tl.minimum(nth, _MOST_PROMPTS)))
    lengths = tl.where(nth < staged, lengths, 0)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.store(staging.row_starts + nth, tl.load(row_starts + first + tl.minimum(nth, staged)), nth <= _MOST_PROMPTS)
        tl.store(staging.entry_starts + nth, tl.cumsum(lengths, 0) - lengths, nth <= _MOST_PROMPTS)

    target = staging.entries
    for prompt in range(first, first + staged):
        entries = tl.load(cache_lengths + prompt)
        _copy_entries(
            slot_table + tl.load(table_rows + prompt).to(tl.int64) * table_stride, entries, cache, target, CHANNELS
        )
        target += entries * (2 * cache.KV_HEADS * cache.SIZE)
    return first, staged


@triton.jit
def _copy_entries(
    slots: tl.tensor, length: tl.tensor, cache: CacheView, target: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    channel = tl.arange(0, CHANNELS)[None, :]
    for first in range(tl.program_id(1) * _ENTRIES_PER_COPY, length, tl.num_programs(1) * _ENTRIES_PER_COPY):
        position = first + tl.arange(0, _ENTRIES_PER_COPY)
        slot = tl.load(slots + tl.minimum(position, length - 1)).to(tl.int64)
        for is_value in tl.static_range(2):
            head = is_value * cache.KV_HEADS + tl.program_id(0)
            entry = slot * (2 * cache.KV_HEADS) + head
            vectors = load_entries(cache, entry, channel, target.dtype.element_ty)
            if cache.FORMAT == "int8":
                vectors *= tl.load(cache.scales + entry)[:, None]
            address = target + (position * (2 * cache.KV_HEADS) + head)[:, None] * cache.SIZE + channel
            tl.store(address, vectors, (position < length)[:, None] & (channel < cache.SIZE))
