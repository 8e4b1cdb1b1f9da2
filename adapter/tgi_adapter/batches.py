"""TGI's batches, kept as sets of requests that the engine runs at its own pace."""

import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tgi_backends.engine.requests import Output

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine


@dataclass(eq=False, slots=True)
class Entry:
    """A request whose last token has not been delivered."""

    wire_id: int  # the router's
    engine_id: int  # our own, since a restarted router counts from 0 again
    max_new_tokens: int
    extended: bool  # its sender knows our additions to TGI's protocol, which sending token ids shows
    reserved: int = 0  # the most tokens that it can come to hold
    next_step: int = 0  # its tokens in the next step: the prompt's length until the first token, then 1
    held: Output | None = None  # to deliver before anything more is taken from the engine


Batch = dict[int, Entry]  # by engine id


class Batches:
    """Calls may overlap if they name different batches. `keep` and `clear` may overlap with any."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._batches: dict[int, Batch] = {}
        self._lock = threading.Lock()

    @property
    def count(self) -> int:
        return len(self._batches)

    def merge(self, batch_id: int, others: Iterable[int], entries: Iterable[Entry] = ()) -> Batch:
        """Gather the batches `others` and new `entries` under `batch_id`. Unknown batches are empty."""
        with self._lock:
            batch = self._batches.setdefault(batch_id, {})
            for other in others:
                if other != batch_id:
                    batch.update(self._batches.pop(other, {}))
            batch.update((entry.engine_id, entry) for entry in entries)
        return batch

    def keep(self, batch_id: int, wire_ids: Collection[int]) -> Batch:
        """Cancel the batch's other requests."""
        with self._lock:
            batch = self._batches.get(batch_id, {})
            # An open call takes its finished requests out meanwhile, without the lock.
            for entry in batch.copy().values():
                if entry.wire_id not in wire_ids and batch.pop(entry.engine_id, None) is not None:
                    self._engine.cancel(entry.engine_id)
            if not batch:
                self._batches.pop(batch_id, None)
        return batch

    def clear(self, batch_id: int | None) -> None:
        for known in list(self._batches) if batch_id is None else [batch_id]:
            self.keep(known, ())

    def collect(
        self, batch: Batch, timeout: float, max_tokens: int | None, gather: float
    ) -> list[tuple[Entry, Output]]:
        """What is ready, with held output first. Waits only if there is none."""
        entries = dict(batch)  # a restarted router may clear the batch during the wait
        ready = []
        for entry in list(entries.values()):
            if entry.held is not None:
                ready.append((entries.pop(entry.engine_id), entry.held))
                entry.held = None
        if entries:
            if ready:
                timeout = gather = 0.0
            taken = self._engine.take(list(entries), timeout, max_tokens, gather)
            ready += [(entries[engine_id], output) for engine_id, output in taken.items()]
        return ready
