"""Output that the engine's thread has posted, until the request's reader takes it."""

import threading
from collections.abc import Collection, Hashable, Mapping

from tgi_backends.engine.requests import Output

# The engine stays at most this many tokens ahead of a request's reader.
MOST_UNREAD = 512


class Mailbox:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        lock = threading.Lock()
        self._changed, self._became_urgent = threading.Condition(lock), threading.Condition(lock)
        self._open: set[Hashable] = set()
        self._begun: set[Hashable] = set()  # that have had their first token
        self._urgent: set[Hashable] = set()  # whose output cannot wait: a first token, a finish, or many tokens
        self._ready: dict[Hashable, Output] = {}
        self._arrivals = 0  # requests opened so far

    def open(self, request_id: int) -> bool:
        """False if the id is in use."""
        with self._changed:
            is_new = request_id not in self._open
            self._open.add(request_id)
            self._arrivals += 1
            self._became_urgent.notify_all()
            return is_new

    def close(self, request_id: int) -> None:
        with self._changed:
            self._forget(request_id)

    def open_ids(self) -> list[Hashable]:
        with self._changed:
            return list(self._open)

    def post(self, outputs: Mapping[Hashable, Output]) -> list[Hashable]:
        """Returns the requests that are now too far ahead of their readers."""
        full = []
        with self._changed:
            for request_id, output in outputs.items():
                if request_id not in self._open:
                    continue
                if output.finish or request_id not in self._begun:
                    self._begun.add(request_id)
                    self._urgent.add(request_id)
                if (held := self._ready.setdefault(request_id, output)) is not output:
                    held.tokens += output.tokens
                    held.finish = held.finish or output.finish
                    if len(held.tokens) >= MOST_UNREAD // 2:  # wake the reader before the request has to pause
                        self._urgent.add(request_id)
                    if len(held.tokens) >= MOST_UNREAD:
                        full.append(request_id)
            self._changed.notify_all()
            if self._urgent:
                self._became_urgent.notify_all()
        return full

    def is_full(self, request_id: Hashable) -> bool:
        held = self._ready.get(request_id)
        return held is not None and len(held.tokens) >= MOST_UNREAD

    def take(
        self, ids: Collection[int], timeout: float, max_tokens: int | None = None, gather: float = 0
    ) -> dict[int, Output]:
        """Wait up to `gather` seconds for urgent output of `ids` or a new request, and then for any output of `ids`."""
        with self._changed:
            if gather:
                seen = self._arrivals
                self._became_urgent.wait_for(lambda: self._arrivals != seen or not self._urgent.isdisjoint(ids), gather)
            self._changed.wait_for(lambda: not self._ready.keys().isdisjoint(ids), timeout - gather)
            return self._pop(list(ids), max_tokens)

    def take_urgent(self, ids: Collection[int], timeout: float) -> dict[int, Output]:
        """Wait for urgent output of `ids`, and leave the rest."""
        with self._changed:
            self._became_urgent.wait_for(lambda: not self._urgent.isdisjoint(ids), timeout)
            return self._pop([request_id for request_id in list(ids) if request_id in self._urgent], None)

    def _pop(self, ids: list[int], max_tokens: int | None) -> dict[int, Output]:
        taken = {}
        for request_id in ids:
            if (output := self._ready.pop(request_id, None)) is None:
                continue
            if max_tokens and len(output.tokens) > max_tokens:
                self._ready[request_id] = Output(output.tokens[max_tokens:], None, output.finish)
                output = Output(output.tokens[:max_tokens], output.prompt_tokens, prefill=output.prefill)
            else:
                self._urgent.discard(request_id)
            if output.finish:
                self._forget(request_id)
            taken[request_id] = output
        return taken

    def _forget(self, request_id: Hashable) -> None:
        for ids in (self._open, self._begun, self._urgent):
            ids.discard(request_id)
        self._ready.pop(request_id, None)
