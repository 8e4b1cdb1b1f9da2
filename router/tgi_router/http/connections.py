"""Limits on connections, and on clients that send or read too slowly, which uvicorn leaves to a proxy."""

import asyncio
import time
from typing import Any

import httptools
from starlette.responses import PlainTextResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tgi_router.settings import (
    CLIENT_TIMEOUT_SECONDS,
    CROWDED_TIMEOUT_SECONDS,
    MAX_HEADER_BYTES,
    MAX_PIPELINED_REQUESTS,
)
from tgi_router.telemetry.request_log import PROBED_PATHS, RequestLog

_PROBED_PATHS = [path.encode() for path in PROBED_PATHS]
_TURN_AWAY = RequestLog(PlainTextResponse("Service Unavailable", 503, {"connection": "close"}))

_LEAST_READ_BYTES = 1 << 20  # in each timeout


class Room:
    """Which connections are served. The others stay just long enough to be told 503, or for a probe."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._admitted: set[LimitedConnection] = set()
        # Both oldest first.
        self._turned_away: dict[LimitedConnection, None] = {}
        self.sending_since: dict[LimitedConnection, float] = {}

    def admit(self, connection: "LimitedConnection") -> bool:
        if connection in self._admitted:
            return True
        while len(self._admitted) >= self._size and self.sending_since:
            slowest, since = next(iter(self.sending_since.items()))
            if slowest is connection or time.monotonic() - since < CROWDED_TIMEOUT_SECONDS:
                break
            self._expel(slowest)
        if len(self._admitted) < self._size:
            self._turned_away.pop(connection, None)
            self._admitted.add(connection)
            return True
        self._turned_away[connection] = None
        if len(self._turned_away) > max(self._size // 4, 16):  # or they would use up the process's files
            self._expel(next(iter(self._turned_away)))
        return False

    def leave(self, connection: "LimitedConnection") -> None:
        self._admitted.discard(connection)
        self._turned_away.pop(connection, None)
        self.sending_since.pop(connection, None)

    def _expel(self, connection: "LimitedConnection") -> None:
        self.leave(connection)
        connection.transport.abort()


class LimitedConnection(HttpToolsProtocol):
    def __init__(self, room: Room, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._room = room
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._framing_bytes = 0  # since the last byte of a body: headers, or a chunked body's trailers
        self._answering: Any = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._room.admit(self)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._room.leave(self)
        for timer in self._timers.values():
            timer.cancel()
        if self._answering and not self._answering.response_complete:  # uvicorn tells only the newest request
            self._answering.disconnected = True
            self._answering.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if not self._is_answering():
            self._expect_request()
        self._framing_bytes += len(data)
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(f"The request is not valid HTTP/1.1, or over {MAX_PIPELINED_REQUESTS} were sent at once.")
        if self._framing_bytes > MAX_HEADER_BYTES:
            self._refuse(f"The request's headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        if not self._is_answering():
            self._expect_request()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._framing_bytes = 0
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise OverflowError
        is_probe = self.parser.get_method() in (b"GET", b"HEAD") and self.url.partition(b"?")[0] in _PROBED_PATHS
        admitted = self._room.admit(self)
        self.app = self.config.loaded_app if admitted or is_probe else _TURN_AWAY
        super().on_headers_complete()
        if not self._is_answering():
            self._answering = self.cycle
        if not admitted:
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._stop_expecting("request")
        self._room.sending_since.pop(self, None)
        if self.cycle.response_complete:  # refused early, and the rest of its body has stopped uvicorn's idle timer
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.transport.is_closing():
            self._expect("closing")
        elif self.pipeline:
            self._answering = self.pipeline[-1][0]
            if self._answering.more_body:
                self._expect_request()
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        self._expect("closing")  # which waits until the last answer has been read
        super().timeout_keep_alive_handler()

    def pause_writing(self) -> None:
        self._expect("reading")
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop_expecting("reading")
        super().resume_writing()

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client offers HTTP/2 by default. The parser then skips the body, so it is given the
                # request again without the offer.
                headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                if len(headers) == len(self.headers):  # CONNECT
                    raise
                start = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
                data = b"\r\n".join([start, *headers, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _refuse(self, reason: str) -> None:
        if not self.transport.is_closing():
            self._expect("closing")
            self.send_400_response(reason)

    def _is_answering(self) -> bool:
        return bool(self._answering) and not self._answering.response_complete

    def _expect_request(self) -> None:
        self._expect("request")
        self._room.sending_since.setdefault(self, time.monotonic())

    def _expect(self, what: str) -> None:
        if what not in self._timers:
            unsent = self.transport.get_write_buffer_size()
            self._timers[what] = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self._give_up, what, unsent)

    def _give_up(self, what: str, unsent_before: int) -> None:
        """A large answer gets more time for as long as its client reads at a fair pace."""
        if unsent_before - self.transport.get_write_buffer_size() < _LEAST_READ_BYTES:
            self.transport.abort()
        else:
            del self._timers[what]
            self._expect(what)

    def _stop_expecting(self, what: str) -> None:
        if timer := self._timers.pop(what, None):
            timer.cancel()
