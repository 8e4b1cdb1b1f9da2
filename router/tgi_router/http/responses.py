"""JSON and server-sent events, as bytes to send."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

HOLE: Any = orjson.Fragment(b"\0")  # stands for a value in an `EventTemplate`. JSON itself never has this byte


class EventTemplate:
    """Events that differ in one text, with all the rest serialised once."""

    def __init__(self, with_hole: bytes) -> None:
        self._head, self._tail = with_hole.split(b"\0")

    def fill(self, texts: list[str]) -> bytes:
        """One event for each."""
        return self._head + (self._tail + self._head).join(map(orjson.dumps, texts)) + self._tail if texts else b""


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def named_event(content: Mapping[str, Any]) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


class JsonInParts(Response):
    """Large JSON, which is written only as fast as the client reads it, and lets other requests run in between."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        for part in self._parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b""})
