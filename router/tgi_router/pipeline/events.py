"""Sends a job's server-sent events. Everything that is ready goes out in one write."""

import asyncio
import time

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, _, write, next_large = self._stream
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
                await job.changed()  # returns at once if the job changed during the send
        finally:
            self._timer.cancel()

    def _watch_for_silence(self) -> None:
        """One timer that checks the time of the last write, since a new one for each token would cost too much."""
        left = self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()
        if left <= 0:
            self._idle, left = True, KEEP_ALIVE_SECONDS
            self._stream.job.wake()
        self._timer = asyncio.get_running_loop().call_later(left, self._watch_for_silence)
