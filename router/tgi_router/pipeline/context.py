"""One POST request: check its API key, read, translate, run, send. `_close` frees what it held."""

import asyncio
import hmac
import os
import time
from functools import partial
from typing import Any

from loguru import logger
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tgi_router.backend.jobs import Job
from tgi_router.http.bodies import Body, parse_json, read_as, read_body
from tgi_router.http.errors import ApiError, BodyError, Overloaded
from tgi_router.http.responses import json_response
from tgi_router.pipeline.events import EventStream
from tgi_router.pipeline.headers import answer_headers
from tgi_router.pipeline.images import load_images
from tgi_router.pipeline.routes import BYTES_PER_TOKEN, Answer, Command, Deferred, Route, Stream, Switch, Vectors, Work
from tgi_router.service import Service
from tgi_router.telemetry.request_log import job_fields, log_fields

_VALUES_PER_BYTE = 16  # writing so many values of an embedding costs about as much as tokenising a byte


class RequestContext(Response):
    """FastAPI takes it for the response and calls it, which gives it the connection before the body is read."""

    def __init__(self, service: Service, route: Route | Switch) -> None:
        super().__init__()
        self._service = service
        self._route = route
        self._arrived_at = time.monotonic()
        self._log_fields: dict[str, Any] = {}
        self._held_bytes = self._held_places = 0
        self._counted = False
        self._job: Job | None = None
        self._failure: str | None = "dropped"  # the client left, unless something else ends the request first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._log_fields = log_fields(scope)
        try:
            self._check_key(headers)
            body = await read_body(headers, receive, self._service.settings.payload_limit, self._hold_bytes)
            if body is None:
                return
            async with asyncio.TaskGroup() as group:
                answer = group.create_task(self._answer(body, scope, receive, send))
                # Once the body is read, the next message is the client's leaving or the answer's end.
                watch = group.create_task(_next_message(receive))
                watch.add_done_callback(lambda _: answer.cancel())
                answer.add_done_callback(lambda _: watch.cancel())
        except ApiError as error:
            await self._refusal(error)(scope, receive, send)
        except Exception:
            self._failure = "internal"
            raise
        finally:
            self._close(scope["path"], headers)

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(body)
            await response(scope, receive, send)
            if self._job and self._job.error:  # it was the stream's last event
                self._record(self._job.error)
            elif self._failure == "dropped":
                self._failure = None
        except ApiError as error:
            await self._refusal(error)(scope, receive, send)
        finally:
            self._hold_places(0)  # now, since the client's next request can arrive before `_close` runs

    async def _respond(self, data: bytes) -> Response:
        service = self._service
        prepare = partial(service.input_workers.run, len(data))
        value = await prepare(partial(parse_json, data))
        route = self._route = self._route.choose(service, value) if isinstance(self._route, Switch) else self._route
        body = await prepare(partial(read_as, route.body, value, bool(service.model.vision)))
        await prepare(partial(service.unknown_fields.report, body, value))
        if route.counted:
            self._counted = True
            service.metrics.request_count.inc()
        try:
            self._hold_places(1)  # first, so that an overloaded server tokenises nothing
            work = await self._translate(route, body, len(data))
        except ApiError as error:
            if not route.refusal:
                raise
            self._record(error)
            return route.refusal(service, body, error)
        return await self._run(work)

    async def _translate(self, route: Route, body: Body, size: int) -> Work:
        service, translate = self._service, partial(route.translate, self._service, body)
        run, find_urls = service.input_workers.run, route.image_urls
        if service.model.vision and find_urls and (urls := await run(size, partial(find_urls, body))):
            held = self._held_bytes  # what is fetched counts as if it had come in the body
            images = await load_images(service, urls, lambda fetched: self._hold_bytes(held + fetched))
            translate = partial(translate, images)
            size += sum(len(images[url].replacement) for url in urls)
        return await run(size, translate)

    async def _run(self, work: Work) -> Response:
        service = self._service
        match work:
            case Stream():
                self._submit(work.job, streams=True)
                return EventStream(service, work, self._route.dialect)
            case Answer():
                self._submit(work.job, streams=False)
                await work.job.finished()
                size = (work.job.answer_tokens() + work.echoed_tokens) * BYTES_PER_TOKEN
                written = await service.answer_workers.run(size, work.write)
                headers = answer_headers(service, work.characters, work.job, written, self._arrived_at)
                return json_response(written.content, headers=headers)
            case Vectors():
                vectors = await service.embedder.embed(work.inputs, work.dimensions, work.normalize)
                content = await service.answer_workers.run(
                    vectors.size // _VALUES_PER_BYTE, lambda: work.write(vectors)
                )
                self._log_fields["prompt_tokens"] = work.prompt_tokens
                headers = {"x-compute-type": service.compute_type, "x-prompt-tokens": str(work.prompt_tokens)}
                return json_response(content, headers=headers)
            case Command():
                return await work.run()
            case Deferred():
                return await service.input_workers.run(*work)

    def _submit(self, job: Job, streams: bool) -> None:
        self._hold_places(len(job.sequences))
        self._service.adapters.pin(job)
        self._job = job
        self._service.metrics.count_arrival(job)
        self._service.dispatcher.submit(job, streams)

    def _check_key(self, headers: Headers) -> None:
        if key := self._service.settings.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            offers = {"`Authorization: Bearer KEY`": given if scheme.lower() == "bearer" else ""}
            if name := self._route.dialect.key_header:
                offers[f"`{name}: KEY`"] = headers.get(name, "")
            if not any(hmac.compare_digest(offer.encode("latin-1"), os.fsencode(key)) for offer in offers.values()):
                raise BodyError(401, f"Send the server's key as {' or '.join(offers)}.", code="invalid_api_key")

    def _hold_bytes(self, size: int) -> None:
        self._held_bytes = self._service.body_budget.take(size, self._held_bytes)

    def _hold_places(self, places: int) -> None:
        """Make this request count as `places` of --max-concurrent-requests, or raise Overloaded."""
        self._service.check_sequence_count(places)
        if places - self._held_places > self._service.free_places:
            raise Overloaded
        self._service.free_places -= places - self._held_places
        self._held_places = places

    def _record(self, error: ApiError) -> None:
        self._failure = error.metric
        if error.code:
            self._log_fields["error_code"] = error.code
        if error.status == 424:
            logger.error("{} (request_id={})", error.for_log(), self._log_fields["request_id"])

    def _refusal(self, error: ApiError) -> Response:
        self._record(error)
        response = self._route.dialect.refusal(error)
        if error.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        return response

    def _close(self, path: str, headers: Headers) -> None:
        service, job = self._service, self._job
        service.free_places += self._held_places
        service.body_budget.free += self._held_bytes
        if job:
            service.dispatcher.cancel(job)
            service.adapters.release(job)
            if self._failure == "dropped" and not job.unfinished:  # clients hang up at the last token
                self._failure = None
            self._log_fields.update(job_fields(job, self._arrived_at))
        self._log_fields["error"] = self._failure
        if self._counted:
            service.metrics.count_ending(job, self._failure, self._arrived_at)
        if service.tracing:
            service.tracing.record(path, self._log_fields["request_id"], headers, self._arrived_at, job, self._failure)


async def _next_message(receive: Receive) -> None:
    await receive()
