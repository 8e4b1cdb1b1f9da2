"""Sends a job's server-sent events. Everything that is ready goes out in one write.

Waking a task and passing through ASGI costs more than a token's event. So while the stream's task has nothing to do,
the dispatcher's call writes straight to the connection. The task keeps the start, the end and whatever has to wait.
"""

import asyncio
import time
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tgi_router.http.connections import LimitedConnection, connection_of
from tgi_router.pipeline.headers import stream_headers
from tgi_router.pipeline.routes import Dialect, Stream
from tgi_router.service import Service
from tgi_router.settings import KEEP_ALIVE_SECONDS


class EventStream(Response):
    def __init__(self, service: Service, stream: Stream, dialect: Dialect) -> None:
        headers = stream_headers(service, stream.characters)
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._service = service
        self._stream = stream
        self._dialect = dialect
        self._written_at = time.monotonic()
        self._idle = False
        self._failure: Exception | None = None  # of a direct write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, _, write, next_large = self._stream
        job.on_tokens = job.wake
        self._watch_for_silence()
        try:
            if self._dialect.delays_status:
                await job.changed()
                if job.error:
                    raise job.error
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while True:
                events = []
                while next_large and (large := next_large()):
                    events.append(await self._service.answer_workers.run(*large))
                last = bool(job.error) or not job.unfinished
                events.append(write())
                if job.error:
                    events.append(self._dialect.error_event(job.error))
                if last:
                    events.append(self._dialect.last_event)
                body = b"".join(events) or (b":\n\n" if self._idle else b"")  # a comment, to keep proxies waiting
                if body or last:
                    self._written_at, self._idle = time.monotonic(), False
                    await send({"type": "http.response.body", "body": body, "more_body": not last})
                if last:
                    return
                if scope["http_version"] == "1.1":  # only there is a body of unknown length sure to be in chunks
                    job.on_tokens = partial(self._write_directly, connection_of(scope))
                await job.changed()  # returns at once if the job changed during the send
                job.on_tokens = job.wake
                if self._failure:
                    raise self._failure
        finally:
            job.on_tokens = None
            self._timer.cancel()

    def _write_directly(self, connection: LimitedConnection) -> None:
        stream, job = self._stream, self._stream.job
        if connection.is_backed_up or stream.next_large or job.error or not job.unfinished or self._failure:
            job.wake()
            return
        try:
            if body := stream.write():
                self._written_at, self._idle = time.monotonic(), False
                connection.write_chunk(body)
        except Exception as error:  # it must end this request, and not the dispatcher's call for all
            self._failure = error
            job.wake()

    def _watch_for_silence(self) -> None:
        """One timer that checks the time of the last write, since a new one for each token would cost too much."""
        left = self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()
        if left <= 0:
            self._idle, left = True, KEEP_ALIVE_SECONDS
            self._stream.job.wake()
        self._timer = asyncio.get_running_loop().call_later(left, self._watch_for_silence)
