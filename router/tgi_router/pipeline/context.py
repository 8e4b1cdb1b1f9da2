"""One request that does work, from its key to its last byte. However it ends, `_close` frees what it held."""

import asyncio
import hmac
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import orjson
from loguru import logger
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Job
from tgi_router.http.bodies import B, BodyBudget, parse_json, read_as, read_body
from tgi_router.http.errors import ApiError, BodyError, InvalidInput, Overloaded
from tgi_router.service import Service
from tgi_router.telemetry.request_log import job_fields, log_fields

T = TypeVar("T")
Handler = Callable[["RequestContext", Any], Awaitable[Response]]


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


class RequestContext(Response):
    """To the framework it is a response, so that it has the connection to itself."""

    def __init__(self, service: Service, handler: Handler, bodies: BodyBudget) -> None:
        super().__init__()
        self.service = service
        self.speaks_openai = False
        self.log_fields: dict[str, Any] = {}
        self._handler = handler
        self._arrived_at = time.monotonic()
        self._bodies = bodies
        self._size = self._held_bytes = 0
        self._places = 0
        self._counted = False
        self._job: Job | None = None
        self._failure: str | None = "dropped"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self.log_fields = log_fields(scope)
        self.speaks_openai = scope["path"].startswith("/v1/")
        try:
            self._check_key(headers)
            body = await read_body(headers, receive, self.service.settings.payload_limit, self._hold_body)
            if body is None:
                return
            async with asyncio.TaskGroup() as group:
                work = group.create_task(self._answer(body, scope, receive, send))
                # Once the body is read, the next message is the client's leaving or the answer's end.
                watch = group.create_task(_next_message(receive))
                watch.add_done_callback(lambda _: work.cancel())
                work.add_done_callback(lambda _: watch.cancel())
        except ApiError as error:
            await self._refusal(error)(scope, receive, send)
        except Exception:
            self._failure = "internal"
            raise
        finally:
            self._close(scope["path"], headers)

    def count(self) -> None:
        """This request asks the model for something, and so appears in the metrics."""
        if not self._counted:
            self._counted = True
            self.service.metrics.request_count.inc()

    def reserve(self, places: int) -> None:
        self.count()
        self.hold(places)

    def hold(self, places: int) -> None:
        """Hold `places` of --max-concurrent-requests in all."""
        limit = self.service.settings.max_concurrent_requests
        if places > limit:
            raise InvalidInput(f"the request needs {places} sequences at once, and the server runs at most {limit}")
        if places - self._places > self.service.free_places:
            raise Overloaded
        self.service.free_places -= places - self._places
        self._places = places

    async def read(self, kind: type[B], value: Any) -> B:
        return await self.prepare(lambda: read_as(kind, value))

    async def prepare(self, work: Callable[[], T]) -> T:
        return await self.service.prepare(self._size, work)

    async def write(self, work: Callable[[], T]) -> T:
        """Run work that grows with the finished job's answer."""
        assert self._job
        return await self.service.write(self._job.answer_tokens(), work)

    def start(self, requests: list[pb.Request], streams: bool) -> Job:
        self.reserve(len(requests))
        self._job = Job(requests, streams)
        self.service.batcher.submit(self._job)
        return self._job

    def fail(self, error: ApiError) -> dict[str, Any]:
        """Returns the error's body."""
        self._failure = error.metric
        if error.code:
            self.log_fields["error_code"] = error.code
        if error.status in (424, 500):
            logger.error("{} (request_id={})", error.for_log(), self.log_fields["request_id"])
        return error.openai_body() if self.speaks_openai else error.native_body()

    def compute_headers(self, characters: int) -> dict[str, str]:
        return {"x-compute-type": self.service.compute_type, "x-compute-characters": str(characters)}

    def timed_response(self, content: Any, characters: int, prompt_tokens: int, generated_tokens: int) -> Response:
        assert self._job
        now, started_at = time.monotonic(), min(sequence.started_at for sequence in self._job.sequences)
        seconds = {
            "x-total-time": now - self._arrived_at,
            "x-validation-time": self._job.queued_at - self._arrived_at,
            "x-queue-time": started_at - self._job.queued_at,
            "x-inference-time": now - started_at,
            "x-time-per-token": (now - started_at) / max(generated_tokens, 1),
        }
        headers = self.compute_headers(characters) | {name: str(int(value * 1000)) for name, value in seconds.items()}
        headers["x-compute-time"] = f"{now - self._arrived_at:.6f}"
        headers["x-prompt-tokens"] = str(prompt_tokens)
        headers["x-generated-tokens"] = str(generated_tokens)
        return json_response(content, headers=headers)

    def _check_key(self, headers: Headers) -> None:
        if key := self.service.settings.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(given.encode("latin-1"), os.fsencode(key)) or scheme.lower() != "bearer":
                raise BodyError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    def _hold_body(self, size: int) -> None:
        self._held_bytes = self._bodies.take(size, self._held_bytes)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        self._size = len(body)
        try:
            response = await self._handler(self, await self.prepare(lambda: parse_json(body)))
            await response(scope, receive, send)
            if self._failure == "dropped":
                self._failure = None
        except ApiError as error:
            await self._refusal(error)(scope, receive, send)
        finally:
            self.hold(0)  # now, since the client's next request can arrive before `_close` runs

    def _refusal(self, error: ApiError) -> Response:
        body = self.fail(error)
        headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
        if isinstance(error, BodyError) and not self.speaks_openai:
            return PlainTextResponse("" if error.status == 401 else str(error), error.status, headers)
        return json_response(body, error.status, headers)

    def _close(self, path: str, headers: Headers) -> None:
        service, job = self.service, self._job
        service.free_places += self._places
        self._bodies.free += self._held_bytes
        if job:
            service.batcher.cancel(job)
            if self._failure == "dropped" and not job.unfinished:  # clients hang up at the last token
                self._failure = None
            self.log_fields.update(job_fields(job, self._arrived_at))
        self.log_fields["error"] = self._failure
        if self._counted and self._failure:
            service.metrics.request_failure.labels(self._failure).inc()
        elif self._counted:
            service.metrics.request_success.inc()
            if job:
                service.metrics.count_job(job, self._arrived_at)
        if service.tracing:
            service.tracing.record(path, self.log_fields["request_id"], headers, self._arrived_at, job, self._failure)


async def _next_message(receive: Receive) -> None:
    await receive()
