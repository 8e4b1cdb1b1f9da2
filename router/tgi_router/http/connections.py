"""Limits on connections, and on clients that send or read too slowly, which uvicorn leaves to a proxy.

`LimitedConnection` watches the bytes, and `limit_connections` tells it when the application has answered. A stream
writes its tokens through it, past the layers of ASGI.
"""

import asyncio
import re
import time
from typing import Any

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tgi_router.settings import (
    CLIENT_TIMEOUT_SECONDS,
    CROWDED_TIMEOUT_SECONDS,
    IDLE_CONNECTION_SECONDS,
    MAX_HEADER_BYTES,
    MAX_PIPELINED_BYTES,
)

_PROBED_PATHS = ("/health", "/ping", "/", "/info", "/metrics")
_LEAST_READ_BYTES = 1 << 20  # that a client must read within a timeout, to be given another
_BLANK_LINE = b"\r\n\r\n"  # ends a request's headers, and a chunked body
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
_HEADERS_TOO_LARGE = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"The request's headers exceed %d bytes." % MAX_HEADER_BYTES
)


def is_probe(scope: Scope) -> bool:
    """Whether the request is one that monitoring makes."""
    return scope["method"] in ("GET", "HEAD") and scope["path"] in _PROBED_PATHS


def connection_of(scope: Scope) -> "LimitedConnection":
    connection: LimitedConnection = scope["state"]["connection"]
    return connection


def limit_connections(app: ASGIApp) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        def send_and_close(message: Message) -> Any:
            return send({**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]})

        connection = connection_of(scope)
        try:
            if connection.admit():
                await app(scope, receive, send)
            else:
                answer = app if is_probe(scope) else PlainTextResponse("Service Unavailable", 503)
                await answer(scope, receive, send_and_close)
        finally:
            asyncio.get_running_loop().call_soon(connection.answered)  # after uvicorn, which may close it

    return limited


class ConnectionLimit:
    """Which connections are served. The others stay just long enough to be told 503, or for a probe."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._admitted: set[LimitedConnection] = set()
        self._turned_away: dict[LimitedConnection, None] = {}  # oldest first
        self.sending_since: dict[LimitedConnection, float] = {}  # those in the middle of a request, likewise

    def admit(self, connection: "LimitedConnection") -> bool:
        """If there is no room, a client that is slow to send its request loses its place."""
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
        connection.abort()


class LimitedConnection(HttpToolsProtocol):
    """Gives uvicorn one request at a time. It extends only the callbacks that asyncio and httptools define."""

    def __init__(self, limit: ConnectionLimit, **arguments: Any) -> None:
        arguments["app_state"] = {"connection": self}  # which each request finds in `scope["state"]`
        super().__init__(**arguments)
        self._limit = limit
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # by what the client has to do
        self._unread = bytearray()  # that uvicorn has not been given
        self._header_bytes = 0  # given since the last byte of a body: headers, or a chunked body's trailers
        self._body_left = 0  # by its Content-Length
        self._in_body = self._answering = self._lost = False
        self.is_backed_up = False  # its client reads too slowly for more to be written

    def admit(self) -> bool:
        return self._lost or self._limit.admit(self)

    def abort(self) -> None:
        self._transport.abort()

    def write_chunk(self, data: bytes) -> None:
        """More of a chunked body that has begun."""
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def answered(self) -> None:
        self._answering = False
        if self._lost:
            return
        if self._transport.is_closing():
            self._expect("read the rest", CLIENT_TIMEOUT_SECONDS)
            return
        self._expect_next_request()
        self._transport.resume_reading()
        self._pass_on()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._transport = transport
        self.admit()
        self._expect_rest_of_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._limit.leave(self)
        for deadline in self._deadlines.values():
            deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        self._pass_on()

    def pause_writing(self) -> None:
        self.is_backed_up = True
        self._expect("read", CLIENT_TIMEOUT_SECONDS)
        super().pause_writing()

    def resume_writing(self) -> None:
        self.is_backed_up = False
        self._stop_expecting("read")
        super().resume_writing()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-length":
            self._body_left = int(value)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._header_bytes, self._in_body, self._answering = 0, True, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._body_left = 0, max(self._body_left - len(body), 0)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._body_left, self._in_body = 0, 0, False
        self._stop_expecting("finish its request")
        self._limit.sending_since.pop(self, None)
        self._expect_next_request()  # if this one was refused before its body had come
        super().on_message_complete()

    def _pass_on(self) -> None:
        while self._unread and not self._transport.is_closing():
            if self._answering and not self._in_body:  # the client sends more without waiting for its answer
                if len(self._unread) > MAX_PIPELINED_BYTES:
                    self.abort()
                elif len(self._unread) > MAX_HEADER_BYTES:
                    self._transport.pause_reading()
                return
            self._expect_rest_of_request()
            if not (piece := self._next_piece()):
                return
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes > MAX_HEADER_BYTES and not self._transport.is_closing():
                self._transport.write(_HEADERS_TOO_LARGE)
                self._transport.close()

    def _next_piece(self) -> bytes:
        """The unread bytes up to the next place where a request can end."""
        unread = self._unread
        if self._in_body and self._body_left:
            end = self._body_left
        elif (end := unread.find(_BLANK_LINE)) >= 0:
            end += len(_BLANK_LINE)
        elif (end := unread.find(b"\r", -10)) < 0:  # an unfinished blank line or `_UPGRADE` waits for its rest
            end = len(unread)
        piece = bytes(unread[:end])
        del unread[:end]
        # Java's client offers HTTP/2 by default, and uvicorn would skip the body of a request with such an offer.
        return piece if self._in_body else _UPGRADE.sub(b"\r\nx-upgrade:", piece)

    def _expect_next_request(self) -> None:
        if not (self._answering or self._in_body):
            self._expect("begin a request", IDLE_CONNECTION_SECONDS)

    def _expect_rest_of_request(self) -> None:
        self._stop_expecting("begin a request")
        self._expect("finish its request", CLIENT_TIMEOUT_SECONDS)
        self._limit.sending_since.setdefault(self, time.monotonic())

    def _expect(self, what: str, seconds: float) -> None:
        if what not in self._deadlines:
            unsent = self._transport.get_write_buffer_size()
            self._deadlines[what] = asyncio.get_running_loop().call_later(seconds, self._time_out, what, unsent)

    def _stop_expecting(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()

    def _time_out(self, what: str, unsent_before: int) -> None:
        """A large answer gets more time for as long as its client reads at a fair pace."""
        del self._deadlines[what]
        if unsent_before - self._transport.get_write_buffer_size() < _LEAST_READ_BYTES:
            self.abort()
        else:
            self._expect(what, CLIENT_TIMEOUT_SECONDS)
