"""Flash attention for ragged prompts that may continue what is already in the cache."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.interface import Heads, Step
from tgi_backends.ops.triton.kv_cache import CacheView
from tgi_backends.ops.triton.launch import Gpu, power_of_two
from tgi_backends.ops.triton.online_softmax import Queries, accumulate, finish_softmax, start_softmax

_SEQUENCES_PER_LOAD = tl.constexpr(128)


def attend_prompts(
    qkv: Tensor,
    step: Step,
    cache: CacheView,
    heads: Heads,
    slopes: Tensor | None,
    window: int | None,
    out: Tensor,
    gpu: Gpu,
) -> None:
    """Attend for every sequence after the first `step.decode_count`."""
    sequences = step.cache_lengths.shape[0]
    channels = max(power_of_two(heads.size), 16)
    queries, keys, warps, stages = _settings(channels, qkv.element_size(), card)
    tiles = (out.shape[0] - step.decode_count) * heads.group // queries + sequences - step.decode_count
    _attend_prompts[(tiles * heads.kv,)](
        qkv,
        qkv.stride(0),
        step.row_starts,
        step.cache_lengths,
        step.table_rows,
        step.slot_table,
        step.slot_table.stride(0),
        cache,
        slopes,
        out,
        out.stride(0),
        step.decode_count,
        sequences,
        heads.query,
        heads.group,
        heads.offset,
        window,
        queries,
        keys,
        channels,
        num_warps=warps,
        num_stages=stages,
    )


def _settings(channels: int, element_size: int, gpu: Gpu) -> tuple[int, int, int, int]:
    """Queries and keys per tile, warps and pipeline stages."""
    if element_size == 4:
        return (64, 32, 4, 1) if channels <= 32 else (16, 16, 8, 1)
    if channels > 128:
        return 64, 32, 8, 2
    return (128, 64, 8, 3) if gpu.shared_memory >= 160 << 10 else (128, 32, 8, 3)


@triton.jit(
    do_not_specialize=[
        "row_starts",
        "cache_lengths",
        "table_rows",
        "slot_table",
        "table_stride",
        "first_sequence",
        "sequences",
    ]
)
def _attend_prompts(
    qkv: tl.tensor,
    stride: tl.tensor,
    row_starts: tl.tensor,
    cache_lengths: tl.tensor,
    table_rows: tl.tensor,
    slot_table: tl.tensor,
    table_stride: tl.tensor,
    cache: CacheView,
    slopes: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first_sequence: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A tile holds consecutive rows times all the query heads of one KV head, so they share each read of the cache."""
    # Backwards, so that a prompt's longest tiles start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % cache.KV_HEADS
    sequence, tile = _find_tile(program // cache.KV_HEADS, row_starts, first_sequence, sequences, GROUP, QUERIES)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    if tile * QUERIES < rows * GROUP:
        cached = tl.load(cache_lengths + sequence) - rows
        query = (tile * QUERIES + tl.arange(0, QUERIES))[:, None]
        head = kv_head * GROUP + query % GROUP - OFFSET
        channel = tl.arange(0, CHANNELS)[None, :]
        inside = (query < rows * GROUP) & (head >= 0) & (head < HEADS) & (channel < cache.SIZE)
        row = (first_row + query // GROUP).to(tl.int64)
        queries = Queries(
            tl.load(qkv + row * stride + head * cache.SIZE + channel, inside, 0.0),
            cached + tl.minimum(query // GROUP, rows - 1),
            tl.minimum(tl.maximum(head, 0), HEADS - 1),
            kv_head,
            slot_table + tl.load(table_rows + sequence).to(tl.int64) * table_stride,
        )

        earliest = cached + tile * QUERIES // GROUP
        end = cached + tl.minimum((tile * QUERIES + QUERIES - 1) // GROUP + 1, rows)
        state = start_softmax(QUERIES, CHANNELS)
        if WINDOW is None:
            edge = (earliest + 1) // KEYS * KEYS
            state = accumulate(state, queries, cache, slopes, 0, edge, WINDOW, KEYS, MASKED=False)
        else:
            edge = tl.maximum(earliest + 1 - WINDOW, 0)
        state = accumulate(state, queries, cache, slopes, edge, end, WINDOW, KEYS, MASKED=True)
        tl.store(out + row * out_stride + head * cache.SIZE + channel, finish_softmax(state, cache), inside)


@triton.jit
def _find_tile(
    index: tl.tensor,
    row_starts: tl.tensor,
    first_sequence: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tuple:
    """The sequence of the step's tile `index`, and which of its tiles that is.

    The nth prompt's tiles start at `queries before it // QUERIES + n`, which leaves at most one spare tile for each.
    """
    origin = tl.load(row_starts + first_sequence)
    prompts = sequences - first_sequence
    begun = 0
    for first in range(0, prompts, _SEQUENCES_PER_LOAD):
        prompt = first + tl.arange(0, _SEQUENCES_PER_LOAD)
        rows_before = tl.load(row_starts + first_sequence + prompt, prompt < prompts, 0) - origin
        begun += tl.sum(((prompt < prompts) & (rows_before * GROUP // QUERIES + prompt <= index)).to(tl.int32))
    sequence = first_sequence + begun - 1
    return sequence, index - (tl.load(row_starts + sequence) - origin) * GROUP // QUERIES - (begun - 1)
