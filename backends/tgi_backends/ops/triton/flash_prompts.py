"""Hands long prompts to torch's flash attention, in a way that a CUDA graph can replay.

That kernel reads contiguous keys, and starts programs for every sequence that it is told of. So the device picks a run
of a few long prompts, "stages" their keys and values by copying them out of the cache, and writes their bounds.
Our kernel serves all the rest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Heads, Scores
from tgi_backends.ops.triton.attention_work import SEQUENCES_PER_LOAD, Tiling, load_lengths
from tgi_backends.ops.triton.kv_cache import CacheView, load_vectors
from tgi_backends.ops.triton.launch import Gpu
from tgi_backends.ops.triton.workspace import Workspace

_STAGING_BYTES = 64 << 20
_MOST_PROMPTS = tl.constexpr(4)
_FEWEST_TOKENS = tl.constexpr(128)
_TOKENS_PER_COPY = tl.constexpr(64)


class Staging(NamedTuple):
    keys_values: Tensor  # [CAPACITY, 2 x KV heads, head size]
    row_starts: Tensor  # [_MOST_PROMPTS + 1]; the places of missing prompts repeat the last bound
    key_starts: Tensor  # likewise, where each prompt begins in `keys_values`
    CAPACITY: tl.constexpr


def flash_serves(qkv: Tensor, out: Tensor, heads: Heads, scores: Scores, gpu: Gpu) -> bool:
    """Torch's kernel takes a scale and a window, and none of the other options."""
    is_plain = all(option is None for name, option in vars(scores).items() if name not in ("scale", "window"))
    if qkv.is_cpu or gpu.capability < 80 or qkv.element_size() != 2 or not is_plain:
        return False
    if heads.rotary:  # nor keys that are wider than the values
        return False
    from torch.nn.attention import varlen  # takes seconds

    is_aligned = not any(n % 8 for x in (qkv, out) for n in (heads.size, x.stride(0), x.storage_offset()))
    has_whole_groups = (heads.offset, heads.query) == (0, heads.kv * heads.group)
    return is_aligned and has_whole_groups and hasattr(varlen, "varlen_attn_out")  # which torch 2.11 lacks


def take_staging(workspace: Workspace, heads: Heads, dtype: torch.dtype) -> Staging:
    capacity = _STAGING_BYTES // (2 * heads.kv * heads.size * dtype.itemsize)
    return Staging(
        workspace.take("flash keys and values", dtype, capacity, 2 * heads.kv, heads.size),
        workspace.take("flash row starts", torch.int32, _MOST_PROMPTS.value + 1),
        workspace.take("flash key starts", torch.int32, _MOST_PROMPTS.value + 1),
        tl.constexpr(capacity),
    )


def attend_staged(qkv: Tensor, staging: Staging, heads: Heads, scores: Scores, out: Tensor) -> None:
    """Only the staged prompts' tokens of `out` are written."""
    from torch.nn.attention.varlen import varlen_attn_out

    varlen_attn_out(
        out.unflatten(1, (heads.query, heads.size)),
        qkv[:, : heads.query * heads.size].unflatten(1, (heads.query, heads.size)),
        staging.keys_values[:, : heads.kv],
        staging.keys_values[:, heads.kv :],
        staging.row_starts,
        staging.key_starts,
        len(qkv),
        len(staging.keys_values),
        scale=scores.scale,
        window_size=(scores.window - 1 if scores.window else -1, 0),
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
    tiling: Tiling,
) -> tl.tuple:
    """Do this program's share of the copying. Gives the first staged sequence, and how many there are."""
    # One load is enough for a captured step. With a loop here, Triton 3.9 stops pipelining the loops over the cache.
    sequence = tl.arange(0, SEQUENCES_PER_LOAD)
    tokens, length = load_lengths(row_starts, cache_lengths, count, sequence)
    first = tl.min(tl.where((tokens >= _FEWEST_TOKENS) & (length <= staging.CAPACITY), sequence, count))

    nth = tl.arange(0, 2 * _MOST_PROMPTS)
    run_tokens, lengths = load_lengths(row_starts, cache_lengths, count, first + nth)
    unseen = tl.maximum(lengths - run_tokens + 1 - tiling.WINDOW, 0) if tiling.WINDOW else 0  # their slots are stale
    lengths -= unseen
    fits = (run_tokens >= _FEWEST_TOKENS) & (tl.cumsum(lengths, 0) <= staging.CAPACITY)
    staged = tl.min(tl.where(fits, _MOST_PROMPTS, tl.minimum(nth, _MOST_PROMPTS)))
    lengths = tl.where(nth < staged, lengths, 0)
    key_starts = tl.cumsum(lengths, 0) - lengths
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.store(staging.row_starts + nth, tl.load(row_starts + first + tl.minimum(nth, staged)), nth <= _MOST_PROMPTS)
        tl.store(staging.key_starts + nth, key_starts, nth <= _MOST_PROMPTS)

    # A staged token's place in the slot table is its place in the staging plus its prompt's shift.
    shifts = tl.load(table_rows + first + nth, nth < staged, 0).to(tl.int64) * table_stride + unseen - key_starts
    total = tl.sum(lengths)
    for begin in range(tl.program_id(1) * _TOKENS_PER_COPY, total, tl.num_programs(1) * _TOKENS_PER_COPY):
        place = tl.minimum(begin + tl.arange(0, _TOKENS_PER_COPY), total - 1)
        inside = (place[:, None] >= key_starts[None, :]) & (place[:, None] < (key_starts + lengths)[None, :])
        slot = tl.load(slot_table + place + tl.sum(tl.where(inside, shifts[None, :], 0), 1))
        _copy_tokens(cache, slot.to(tl.int64), staging.keys_values, place, tiling.CHANNELS)
    return first, staged


@triton.jit
def _copy_tokens(
    cache: CacheView, slot: tl.tensor, target: tl.tensor, place: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """Copy the keys and values of this program's KV head."""
    channel = tl.arange(0, CHANNELS)[None, :]
    for is_value in tl.static_range(2):
        head = is_value * cache.KV_HEADS + tl.program_id(0)
        index = slot * (2 * cache.KV_HEADS) + head
        vectors = load_vectors(cache, index, channel, target.dtype.element_ty)
        if cache.FORMAT == "int8":
            vectors *= tl.load(cache.scales + index)[:, None]
        address = target + (place * (2 * cache.KV_HEADS) + head)[:, None] * cache.SIZE + channel
        tl.store(address, vectors, channel < cache.SIZE)
