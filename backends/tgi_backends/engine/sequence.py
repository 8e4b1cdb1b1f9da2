"""A request as the scheduler sees it: its tokens, and their slots in the KV cache."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import cast

from tgi_backends.engine.prefix_cache import Node
from tgi_backends.models.layout import Layout
from tgi_backends.specs.cache import CompressionRate


@dataclass(eq=False, slots=True)
class Sequence:
    id: Hashable
    tokens: list[int]  # the prompt and the output that the host has read
    prompt_length: int
    max_length: int  # no token is sampled past this length
    compression: CompressionRate | None = None  # of its KV cache, under the model's cache policy
    # What its keys and values depend on besides the tokens, such as the adapter. Only equal scopes share a prefix.
    cache_scope: Hashable = None
    adapter: int = 0  # 0 is the base model
    layout: Layout | None = None  # if it has images, or the model an encoder
    scores_prompt: bool = False  # its prompt's logprobs are wanted, and not yet computed
    # Guesses at what follows `tokens`, for its next step to check. Whoever sets it first outranks the proposer.
    draft: list[int] = field(default_factory=list)
    paused: bool = False  # its reader is far behind
    first_try: "Sequence | None" = None  # set on the second try after a NaN; see poison.py

    priority: int = 0  # lower goes first
    arrival: int = field(default_factory=count().__next__)
    overtaken: int = 0  # by later arrivals, while it was the oldest one waiting
    overdue: bool = False  # overtaken too often, so that it now outranks every priority
    cached_tokens: int = 0  # its hits in the prefix cache, at the last look-up

    in_flight: int = 0  # tokens sampled on the device that the host has not read
    table_row: int | None = None  # its row of the slot table, while it is running
    computed: int = 0  # tokens that are in the KV cache, or in a step that will put them there
    cache_length: int = 0  # the slots that those fill: as many, unless the cache is compressed
    compressed: int = 0  # how many of those slots hold compressed windows
    slots: list[int] = field(default_factory=list)  # by position in the cache, with a few to spare
    node: Node | None = None  # where its path in the prefix cache ends
    shared: int = 0  # the tokens on that path, whose slots belong to the prefix cache
    # Slots on that path that stay its own, because it computed tokens that the prefix cache had already.
    duplicates: list[int] = field(default_factory=list)
    window_slots: list[int] = field(default_factory=list)  # one for each of its last `slots`; see windows.py

    @property
    def memory(self) -> int:
        """How many of its first tokens only cross-attention reads."""
        return self.layout.memory if self.layout else 0

    def cache_keys(self, start: int, stop: int) -> list[Hashable]:
        """What the prefix cache matches. The first carries `cache_scope`, so adapters and the like never share."""
        keys = cast("list[Hashable]", self.tokens[start:stop])
        for position, mark in self.layout.marks.items() if self.layout else ():
            if 0 <= position - start < len(keys):
                keys[position - start] = (mark, keys[position - start])
        if start == 0 and keys:
            keys[0] = (self.cache_scope, keys[0])
        return keys

    @property
    def window_start(self) -> int:
        """The position of its first window slot."""
        return len(self.slots) - len(self.window_slots)

    @property
    def rank(self) -> tuple[bool, int, int]:
        """The lowest is admitted first and pre-empted last."""
        return not self.overdue, 0 if self.overdue else self.priority, self.arrival

    @property
    def is_prefilling(self) -> bool:
        """Computing its prompt, or after pre-emption its output so far."""
        return self.computed < max(self.prompt_length, len(self.tokens) - 1)

    @property
    def tokens_left(self) -> int:
        """How many to compute before its next token is sampled; an estimate while it waits."""
        return len(self.tokens) - (self.cached_tokens if self.table_row is None else self.computed)
