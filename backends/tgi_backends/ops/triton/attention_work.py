"""Divides a step's attention among programs, on the device, so that a launch depends on no sequence's length.

A tile is some consecutive tokens of one sequence times the query heads of one KV head, which share each read of the
cache. A tile that would read more than its fair share of the launch's keys is split along them, as in flash decoding.
An item, which one program takes, is a whole tile or one split. A part is the place for a split's result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

SEQUENCES_PER_LOAD = tl.constexpr(512)


class Tiling(NamedTuple):
    HEADS: tl.constexpr
    GROUP: tl.constexpr
    OFFSET: tl.constexpr
    WINDOW: tl.constexpr  # the most tokens that a query sees, in a window or in a chunk; 0 for all
    QUERIES: tl.constexpr  # in a tile
    KEYS: tl.constexpr  # in a block: one turn of the loop over the cache
    CHANNELS: tl.constexpr
    SHORT_TOKENS: tl.constexpr  # a sequence of at most this many new tokens is short
    SHORT: tl.constexpr  # the launch serves the short sequences, or else the others
    SHORTEST_SPLIT: tl.constexpr  # in blocks


class Sequences(NamedTuple):
    row_starts: tl.tensor
    cache_lengths: tl.tensor
    size: tl.tensor
    first_skipped: tl.tensor  # another kernel serves this many sequences, from this one on
    skipped: tl.tensor


class Item(NamedTuple):
    sequence: tl.tensor
    tile: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    first_part: tl.tensor  # if the tile is split: where the results of its splits go, one after another


@triton.jit
def fair_share(sequences: Sequences, shares: tl.tensor, tiling: Tiling) -> tl.tensor:
    """The blocks for one item. There are then at most `shares` more items than tiles, and `2 * shares` parts."""
    total = 0
    for first in range(0, sequences.size, SEQUENCES_PER_LOAD):
        tiles, blocks = _measure(sequences, first + tl.arange(0, SEQUENCES_PER_LOAD), tiling)
        total += tl.sum(tiles * blocks)
    return tl.maximum((total + shares - 1) // shares, tiling.SHORTEST_SPLIT)


@triton.jit
def find_sequence(index: tl.tensor, sequences: Sequences, share: tl.tensor, tiling: Tiling) -> tl.tuple:
    """The sequence that has item `index`, the items and parts before that sequence, and the items of the launch."""
    sequence, items_before, parts_before, total = 0, 0, 0, 0
    for first in range(0, sequences.size, SEQUENCES_PER_LOAD):
        tiles, blocks = _measure(sequences, first + tl.arange(0, SEQUENCES_PER_LOAD), tiling)
        items = tiles * ((blocks + share - 1) // share)
        before = total + tl.cumsum(items, 0) <= index
        sequence += tl.sum(before.to(tl.int32))
        items_before += tl.sum(tl.where(before, items, 0))
        parts_before += tl.sum(tl.where(before & (blocks > share), items, 0))
        total += tl.sum(items)
    return sequence, items_before, parts_before, total


@triton.jit
def describe_item(
    nth: tl.tensor, sequence: tl.tensor, parts_before: tl.tensor, sequences: Sequences, share: tl.tensor, tiling: Tiling
) -> Item:
    """A sequence's `nth` item. Its last tile comes first, as that has the most to read."""
    tiles, blocks = _measure(sequences, sequence, tiling)
    splits = (blocks + share - 1) // share
    return Item(sequence, tiles - 1 - nth // splits, nth % splits, splits, parts_before + nth // splits * splits)


@triton.jit
def load_lengths(row_starts: tl.tensor, cache_lengths: tl.tensor, size: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """The new tokens and the cache lengths of sequences. Those past the last have none."""
    present = sequence < size
    tokens = tl.load(row_starts + sequence + 1, present, 0) - tl.load(row_starts + sequence, present, 0)
    return tokens, tl.load(cache_lengths + sequence, present, 0)


@triton.jit
def _measure(sequences: Sequences, sequence: tl.tensor, tiling: Tiling) -> tl.tuple:
    """The tiles that sequences have in this launch, and the blocks that their average tile reads."""
    tokens, length = load_lengths(sequences.row_starts, sequences.cache_lengths, sequences.size, sequence)
    if tiling.SHORT:
        ours = tokens <= tiling.SHORT_TOKENS
    else:
        is_left = (sequence < sequences.first_skipped) | (sequence >= sequences.first_skipped + sequences.skipped)
        ours = (tokens > tiling.SHORT_TOKENS) & is_left
    reach = length - tokens // 2
    if tiling.WINDOW:
        reach = tl.minimum(reach, tiling.WINDOW)
    tiles = (tokens * tiling.GROUP + (tiling.QUERIES - 1)) // tiling.QUERIES
    return tl.where(ours, tiles, 0), (reach + (tiling.KEYS - 1)) // tiling.KEYS
