"""Server-sent events. Everything that is ready goes out in one write."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tgi_router.backend.jobs import Job
from tgi_router.pipeline.context import RequestContext
from tgi_router.settings import KEEP_ALIVE_SECONDS

STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


class EventStream(Response):
    """`write` gives the events for what the job has produced since it was last called.

    `write_large` runs before it, and takes those that would hold up other streams.
    """

    def __init__(
        self,
        context: RequestContext,
        job: Job,
        characters: int,
        write: Callable[[], bytes],
        write_large: Callable[[], Awaitable[bytes]] | None = None,
    ) -> None:
        headers = STREAM_HEADERS | context.compute_headers(characters)
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._context = context
        self._job = job
        self._write = write
        self._write_large = write_large
        self._written_at = time.monotonic()
        self._idle = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, openai = self._job, self._context.speaks_openai
        self._watch()
        try:
            if openai:
                # Only the shard can tell that a grammar is invalid, and that deserves a status.
                await job.changed()
                if job.error:
                    raise job.error
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while True:
                large = await self._write_large() if self._write_large else b""
                # A job that changes during a write has woken already, so `changed` returns at once.
                last = bool(job.error) or not job.unfinished
                body = large + self._write() or (b":\n\n" if self._idle else b"")
                if job.error:
                    body += event(self._context.fail(job.error))
                if last and openai:
                    body += b"data: [DONE]\n\n"
                if body or last:
                    self._written_at, self._idle = time.monotonic(), False
                    await send({"type": "http.response.body", "body": body, "more_body": not last})
                if last:
                    return
                await job.changed()
        finally:
            self._timer.cancel()

    def _watch(self) -> None:
        """One timer that looks back, since setting a new one for each token would cost more than the token."""
        left = self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()
        if left <= 0:
            self._idle, left = True, KEEP_ALIVE_SECONDS
            self._job.wake()
        self._timer = asyncio.get_running_loop().call_later(left, self._watch)
