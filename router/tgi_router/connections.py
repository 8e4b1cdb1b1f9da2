"""Limits on clients that send or read too slowly, which uvicorn leaves to a proxy."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tgi_router.settings import CLIENT_TIMEOUT_SECONDS, MAX_HEADER_BYTES


class LimitedConnection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._in_head = True
        self._head_bytes = 0
        self._expect("request")

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in self._timers.values():
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._in_head:
            self._expect("request")
            self._head_bytes += len(data)
        super().data_received(data)
        if self._in_head and self._head_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head = True
        self._received("request")
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._expect("reading")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._received("reading")
        super().resume_writing()

    def _expect(self, what: str) -> None:
        if what not in self._timers:
            self._timers[what] = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self.transport.abort)

    def _received(self, what: str) -> None:
        if timer := self._timers.pop(what, None):
            timer.cancel()
