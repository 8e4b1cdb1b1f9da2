"""One step as the scheduler describes it. Rank 0 sends it to the others, and all ranks run it alike.

A slot holds one token of KV cache. A sequence's "table row" is its row of the slot table, which lists its slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

# In place of a token id: the token last sampled for that sequence, which the host has not read yet.
LAST_SAMPLED = -1


class Compression(NamedTuple):
    """Replace the full window that follows a sequence's first `compressed` slots by a summary in `slots`."""

    table_row: int
    compressed: int
    window: int
    slots: list[int]


class CachedPrefix(NamedTuple):
    """The slots of a new sequence's hit in the prefix cache."""

    table_row: int
    slots: list[int]


class WindowPrefix(NamedTuple):
    """The window slots of such a hit's last tokens, from position `start` on."""

    table_row: int
    start: int
    slots: list[int]


@dataclass
class SamplingBatch:
    """How to pick a token from each output row of a step."""

    rows: int
    table_rows: list[int] | None = None  # each token is kept as the `LAST_SAMPLED` of this row; None keeps none
    settings: np.ndarray | None = None  # as in `SamplingTensors`; None if all rows are greedy
    noise_keys: np.ndarray | None = None  # uint64
    done: bool = False  # the step's CUDA graph has sampled already


@dataclass
class StepPlan:
    # One for each token.
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # in the cache
    slots: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)  # the table row of the token's sequence
    prompt_lengths: list[int] = field(default_factory=list)
    # One for each sequence. `row_starts` is where its tokens begin, and ends with their total.
    row_starts: list[int] = field(default_factory=lambda: [0])
    cache_lengths: list[int] = field(default_factory=list)
    table_rows: list[int] = field(default_factory=list)

    output_rows: list[int] = field(default_factory=list)  # the tokens that get logits
    window_slots: list[int] = field(default_factory=list)  # for each token, if windowed layers have their own pool
    # These take effect before the pass.
    adapters: dict[int, int] = field(default_factory=dict)  # of the sequences that start, by table row
    prefixes: list[CachedPrefix] = field(default_factory=list)
    window_prefixes: list[WindowPrefix] = field(default_factory=list)
    compressions: list[Compression] = field(default_factory=list)
    # Rank 0's alone, and not sent to the others. A padded step ends by sampling this way.
    sampling: SamplingBatch | None = None

    def add(
        self, table_row: int, tokens: Sequence[int], position: int, slots: Sequence[int], prompt: int, outputs: int
    ) -> None:
        """Append one sequence's tokens, from `position` on. The last `outputs` of them give logits."""
        count = len(tokens)
        self.token_ids += tokens
        self.positions += range(position, position + count)
        self.slots += slots
        self.owners += [table_row] * count
        self.prompt_lengths += [prompt] * count
        end = len(self.token_ids)
        self.row_starts.append(end)
        self.cache_lengths.append(position + count)
        self.table_rows.append(table_row)
        self.output_rows += range(end - outputs, end)

    def start_with_single_tokens(
        self, table_rows: list[int], tokens: list[int], positions: list[int], slots: list[int], prompts: list[int]
    ) -> None:
        """As `add` for each of the first sequences, which all have one token and one output."""
        self.token_ids, self.positions, self.slots, self.prompt_lengths = tokens[:], positions[:], slots, prompts
        self.owners, self.table_rows = table_rows, table_rows[:]
        self.row_starts = list(range(len(tokens) + 1))
        self.cache_lengths = [position + 1 for position in positions]
        self.output_rows = self.row_starts[:-1]

    def columns(self) -> tuple[list[int], ...]:
        """The fields that go to the device, in the order of their declaration."""
        per_row = (self.token_ids, self.positions, self.slots, self.owners, self.prompt_lengths)
        return *per_row, self.row_starts, self.cache_lengths, self.table_rows, self.output_rows

    def encode(self) -> np.ndarray:
        lists = [
            [len(self.prefixes), len(self.compressions), len(self.window_prefixes)],
            list(self.adapters),
            list(self.adapters.values()),
            *self.columns(),
            self.window_slots,
            *([row, *slots] for row, slots in self.prefixes),
            *([row, compressed, window, *slots] for row, compressed, window, slots in self.compressions),
            *([row, start, *slots] for row, start, slots in self.window_prefixes),
        ]
        return np.fromiter(chain([len(lists)], map(len, lists), *lists), np.int32)

    @classmethod
    def decode(cls, encoded: np.ndarray) -> "StepPlan":
        words = iter(encoded.tolist())
        lengths = list(islice(words, next(words)))
        lists = (list(islice(words, length)) for length in lengths)
        prefixes, compressions, window_prefixes = next(lists)
        plan = cls(adapters=dict(zip(next(lists), next(lists), strict=True)))
        for column in plan.columns():
            column[:] = next(lists)
        plan.window_slots = next(lists)
        plan.prefixes = [CachedPrefix(words[0], words[1:]) for words in islice(lists, prefixes)]
        plan.compressions = [
            Compression(words[0], words[1], words[2], words[3:]) for words in islice(lists, compressions)
        ]
        plan.window_prefixes = [WindowPrefix(words[0], words[1], words[2:]) for words in islice(lists, window_prefixes)]
        return plan
