"""Output that waits for its reader."""

import threading
from collections.abc import Hashable, Iterable, Mapping

from tgi_backends.engine.requests import Output

# The engine stays at most this many tokens ahead of a request's reader.
MOST_UNREAD = 512


class Mailbox:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._open: set[Hashable] = set()
        self._ready: dict[Hashable, Output] = {}

    def open(self, request_id: int) -> bool:
        """False if the id is in use."""
        with self._changed:
            is_new = request_id not in self._open
            self._open.add(request_id)
            return is_new

    def close(self, request_id: int) -> None:
        with self._changed:
            self._open.discard(request_id)
            self._ready.pop(request_id, None)

    def open_ids(self) -> list[Hashable]:
        with self._changed:
            return list(self._open)

    def post(self, outputs: Mapping[Hashable, Output]) -> list[Hashable]:
        """Returns the requests that are now too far ahead of their readers."""
        full = []
        with self._changed:
            for request_id, output in outputs.items():
                if request_id in self._open and (held := self._ready.setdefault(request_id, output)) is not output:
                    held.tokens += output.tokens
                    held.finish = held.finish or output.finish
                    if len(held.tokens) >= MOST_UNREAD:
                        full.append(request_id)
            self._changed.notify_all()
        return full

    def is_full(self, request_id: Hashable) -> bool:
        held = self._ready.get(request_id)
        return held is not None and len(held.tokens) >= MOST_UNREAD

    def take(self, ids: Iterable[int], timeout: float, max_tokens: int | None) -> dict[int, Output]:
        wanted, taken = list(ids), {}
        with self._changed:
            self._changed.wait_for(lambda: not self._ready.keys().isdisjoint(wanted), timeout)
            for request_id in wanted:
                if (output := self._ready.pop(request_id, None)) is None:
                    continue
                if max_tokens and len(output.tokens) > max_tokens:
                    self._ready[request_id] = Output(output.tokens[max_tokens:], None, output.finish)
                    output = Output(output.tokens[:max_tokens], output.prompt_tokens)
                if output.finish:
                    self._open.remove(request_id)
                taken[request_id] = output
        return taken
