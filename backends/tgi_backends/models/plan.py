"""One step as the scheduler describes it. Rank 0 sends it to the others, and all ranks run it alike.

A slot holds one token of KV cache. A sequence's "table row" is its row of the slot table, which lists its slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tgi_backends.models.layout import COLUMNS, Layout

if TYPE_CHECKING:
    from torch import Tensor

# In place of a token id: the token last sampled for that sequence, which the host has not read yet.
LAST_SAMPLED = -1
_NO_TOKEN = -2  # for a row of an image: its embedding is zeros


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
    tables: list[tuple[int, np.ndarray]] = field(default_factory=list)  # from a `Layout`, each with its first row
    has_features: bool = False
    # These take effect before the pass.
    memory: "StepPlan | None" = None  # a pass of its own, over what cross-attention will read
    adapters: dict[int, int] = field(default_factory=dict)  # of the sequences that start, by table row
    prefixes: list[CachedPrefix] = field(default_factory=list)
    window_prefixes: list[WindowPrefix] = field(default_factory=list)
    compressions: list[Compression] = field(default_factory=list)
    # Rank 0's alone, and not sent to the others. A padded step ends by sampling this way.
    sampling: SamplingBatch | None = None
    features: list[tuple[int, "Tensor"]] = field(default_factory=list)  # likewise; each with its first row

    def add(
        self,
        table_row: int,
        tokens: Sequence[int],
        position: int,
        slots: Sequence[int],
        prompt: int,
        outputs: int,
        layout: Layout | None = None,
    ) -> None:
        """Append one sequence's tokens, from `position` on. The last `outputs` of them give logits."""
        if layout and position < layout.memory < position + len(tokens):
            cut = layout.memory - position
            self.add(table_row, tokens[:cut], position, slots[:cut], prompt, 0, layout)
            self.add(table_row, tokens[cut:], layout.memory, slots[cut:], prompt, outputs, layout)
            return
        plan = self
        if layout and position < layout.memory:
            plan = self.memory = self.memory or StepPlan()
        plan._append(table_row, tokens, position, slots, prompt, outputs)
        if layout:
            plan._apply(layout, position, position + len(tokens))

    def _apply(self, layout: Layout, start: int, stop: int) -> None:
        """To the tokens that were just appended."""
        offset = len(self.token_ids) - stop
        self.tables.append((offset + start, layout.rows(start, stop)))
        for position, features in layout.features_within(start, stop):
            row = offset + position
            self.token_ids[row : row + len(features)] = [_NO_TOKEN] * len(features)
            self.features.append((row, features))
            self.has_features = True

    def _append(
        self, table_row: int, tokens: Sequence[int], position: int, slots: Sequence[int], prompt: int, outputs: int
    ) -> None:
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

    def same_rows(self, token_ids: list[int]) -> "StepPlan":
        """Other tokens in the same positions and slots, with no outputs."""
        by_token = (self.positions, self.slots, self.owners, self.prompt_lengths)
        return StepPlan(token_ids, *by_token, self.row_starts, self.cache_lengths, self.table_rows)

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
            [len(self.prefixes), len(self.compressions), len(self.window_prefixes), self.has_features],
            self.memory.encode().tolist() if self.memory else [],
            list(self.adapters),
            list(self.adapters.values()),
            *self.columns(),
            self.window_slots,
            *([row, *slots] for row, slots in self.prefixes),
            *([row, compressed, window, *slots] for row, compressed, window, slots in self.compressions),
            *([row, start, *slots] for row, start, slots in self.window_prefixes),
            *([row, *table.ravel().tolist()] for row, table in self.tables),
        ]
        return np.fromiter(chain([len(lists)], map(len, lists), *lists), np.int32)

    @classmethod
    def decode(cls, encoded: np.ndarray) -> "StepPlan":
        words = iter(encoded.tolist())
        lengths = list(islice(words, next(words)))
        lists = (list(islice(words, length)) for length in lengths)
        prefixes, compressions, window_prefixes, has_features = next(lists)
        plan = cls(has_features=bool(has_features))
        if memory := next(lists):
            plan.memory = cls.decode(np.array(memory))
        plan.adapters = dict(zip(next(lists), next(lists), strict=True))
        for column in plan.columns():
            column[:] = next(lists)
        plan.window_slots = next(lists)
        plan.prefixes = [CachedPrefix(words[0], words[1:]) for words in islice(lists, prefixes)]
        plan.compressions = [
            Compression(words[0], words[1], words[2], words[3:]) for words in islice(lists, compressions)
        ]
        plan.window_prefixes = [WindowPrefix(words[0], words[1], words[2:]) for words in islice(lists, window_prefixes)]
        plan.tables = [(words[0], np.reshape(words[1:], (-1, COLUMNS))) for words in lists]
        return plan
