"""A request as the scheduler sees it: tokens, and where their cache entries are."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

from tgi_backends.engine.prefix_cache import Node
from tgi_backends.engine.speculation import Drafter


@dataclass(eq=False, slots=True)
class Sequence:
    id: Hashable
    tokens: list[int]  # the prompt and the output that the host has read
    prompt_length: int
    longest: int  # no token is sampled past this length
    ratio: int = 0  # Activation Beacon's; 0 never compresses
    # Sequences share cache entries only if this is equal: it holds all else that the entries depend on.
    cache_scope: Hashable = None
    adapter: int = 0  # 0 is the base model
    scores_prompt: bool = False  # wants the logits of its prompt's rows
    drafter: Drafter | None = None
    paused: bool = False  # its reader is far behind
    first_try: "Sequence | None" = None  # if that met a NaN which may have come from the prefix cache

    priority: int = 0  # lower goes first
    arrival: int = field(default_factory=count().__next__)
    overtaken: int = 0  # by later arrivals, while it was the oldest one waiting
    overdue: bool = False  # overtaken too often, so that it now outranks every priority
    reused: int = 0  # the tokens that the prefix cache had of it when it last asked

    unread: int = 0  # tokens sampled on the device that the host has not read
    table_row: int | None = None  # None unless it is running
    fed: int = 0  # tokens that have been given to a step
    entries: int = 0  # the cache entries of those; fewer once a window is compressed
    compressed: int = 0
    slots: list[int] = field(default_factory=list)  # by entry, with a few to spare
    # The first `shared` slots are the prefix cache's, but for `duplicates` of entries that it had already.
    node: Node | None = None
    shared: int = 0
    duplicates: list[int] = field(default_factory=list)

    @property
    def rank(self) -> tuple[bool, int, int]:
        """The lowest is admitted first and pre-empted last."""
        return not self.overdue, 0 if self.overdue else self.priority, self.arrival

    @property
    def is_prefilling(self) -> bool:
        """Computing its prompt, or after pre-emption its output so far."""
        return self.fed < max(self.prompt_length, len(self.tokens) - 1)

    @property
    def tokens_left(self) -> int:
        """To compute before its next token is sampled; an estimate while it waits."""
        return len(self.tokens) - (self.reused if self.table_row is None else self.fed)
