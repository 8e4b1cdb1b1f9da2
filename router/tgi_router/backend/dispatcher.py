"""Hands sequences to the shard and their tokens back. The engine schedules; a batch is only what a call names."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Coroutine, Iterable
from typing import Any

import grpc
from loguru import logger

from tgi_proto import PROBE_ID
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Job, Sequence
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Stub, is_loss
from tgi_router.http.errors import ApiError, GenerationFailed, Incomplete, IncompleteStream, InvalidInput
from tgi_router.telemetry.metrics import Metrics

Answer = pb.PrefillResponse | pb.DecodeResponse

_MOST_OVERTAKES = 8  # of the oldest waiting sequence, before it goes next whatever its priority


class Batcher:
    def __init__(self, stub: Stub, outages: Outages, metrics: Metrics, max_batch_size: int | None) -> None:
        self._stub = stub
        self._outages = outages
        outages.on_change = self._start_over
        self._metrics = metrics
        self._max_batch_size = max_batch_size
        self._ids = itertools.count()
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}
        self._suspects: list[Sequence] = []  # waiting, and lost in a crash before their first token
        self._batches: list[pb.CachedBatch] = []  # for the next shared Decode
        self._newcomers = 0  # batches in their first Decode
        self._admitting = self._decoding = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.reserved_tokens = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> None:
        self._metrics.count_arrival(job)
        for sequence in job.sequences:
            sequence.request.id = next(self._ids)
            self._waiting[sequence.request.id] = sequence
        self._admit_soon()

    def cancel(self, job: Job) -> None:
        """The shard hears of it when the open call returns."""
        for sequence in job.sequences:
            self._waiting.pop(sequence.request.id, None)
            self._running.pop(sequence.request.id, None)
        self._admit_soon()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):  # its sequences would wait for ever
            logger.opt(exception=error).error("Lost track of a batch")
            self._outages.begin()

    def _admit_soon(self) -> None:
        if not self._waiting or self._admitting:
            return
        if not self._outages.ongoing:
            self._admitting = True
            self._spawn(self._admit())
        elif error := self._outages.verdict(crashes=0):
            for sequence in self._waiting.values():
                sequence.job.fail(error)

    def _start_over(self) -> None:
        """The shard's batches are gone. Their sequences go back to the head of the queue, with their output."""
        for task in self._tasks:
            task.cancel()
        lost, self._running, self._batches = self._running, {}, []
        self._newcomers = self.reserved_tokens = 0
        self._admitting = self._decoding = False
        self._waiting = lost | self._waiting
        for sequence in lost.values():
            sequence.crashes += 1
            if error := self._outages.verdict(sequence.crashes):
                sequence.job.fail(error)
                self.cancel(sequence.job)
        if len(lost) > 1:
            self._suspects += [sequence for sequence in lost.values() if not sequence.first_token_at]
        self._admit_soon()

    async def _admit(self) -> None:
        """One Prefill at a time keeps the order of arrival, and gathers a burst into few calls."""
        while self._suspects and self._outages.may_send():
            await self._try_alone(self._suspects.pop(0))
        while self._waiting and self._outages.may_send() and (requests := self._next_requests()):
            self._metrics.batch_next_size.observe(len(requests))
            batch = pb.Batch(id=next(self._ids), requests=requests, size=len(requests))
            named = pb.CachedBatch(id=batch.id, size=batch.size, request_ids=[request.id for request in requests])
            call = self._stub.Prefill(pb.PrefillRequest(batch=batch))
            if left := await self._call("prefill", _once(call), [named]):
                self._newcomers += 1
                self._spawn(self._decode(left))
        self._admitting = False

    async def _try_alone(self, suspect: Sequence) -> None:
        """Its prompt may be what crashed the shards. If it does so again, no other request is running."""
        key = suspect.request.id
        if key not in self._waiting:
            return
        self._running[key] = self._waiting.pop(key)
        probe = pb.PrefillRequest(batch=pb.Batch(id=PROBE_ID, requests=[suspect.request], size=1))
        probe.batch.requests[0].stopping_parameters.max_new_tokens = 1
        try:
            await self._stub.Prefill(probe)
        except grpc.aio.AioRpcError as error:
            if is_loss(error):
                await self._abandon([], error)
        if self._running.pop(key, None):
            self._waiting = {key: suspect} | self._waiting

    def _next_requests(self) -> list[pb.Request]:
        if self._max_batch_size is None:
            admitted, self._waiting = self._waiting, {}
        else:
            room = min(self._max_batch_size - len(self._running), len(self._waiting))
            admitted = dict(self._pop_next() for _ in range(room))
        self._running.update(admitted)
        now = time.monotonic()
        for sequence in admitted.values():
            sequence.sent_at = now
        return [sequence.remaining_request() for sequence in admitted.values()]

    def _pop_next(self) -> tuple[int, Sequence]:
        """By priority and then by arrival, but a sequence that a crash interrupted gets its place back."""
        chosen = oldest = next(iter(self._waiting.values()))
        if not oldest.crashes and oldest.overtaken < _MOST_OVERTAKES:
            chosen = min(self._waiting.values(), key=lambda sequence: sequence.request.priority)
            oldest.overtaken += 1
        return chosen.request.id, self._waiting.pop(chosen.request.id)

    async def _decode(self, new: pb.CachedBatch) -> None:
        """A new batch makes its first call alone, since the shared one may be waiting on silent requests."""
        left = await self._call("decode", _once(self._stub.Decode(pb.DecodeRequest(batches=[new]))), [new])
        self._newcomers -= 1
        if left:
            self._batches.append(left)
        if self._decoding:
            return
        self._decoding = True
        while self._batches:
            batches, self._batches = self._batches, []
            left = await self._call("decode", self._shared_call(batches), batches)
            self.reserved_tokens = left.max_tokens if left else 0
            if left:
                self._batches.append(left)
        self._decoding = False

    def _shared_call(self, batches: list[pb.CachedBatch]) -> AsyncIterable[Answer]:
        if len(batches) > 1:
            self._metrics.batch_concat.inc()
        if self._newcomers or self._admitting:  # they join at the next call, so this one must be short
            return _once(self._stub.Decode(pb.DecodeRequest(batches=batches)))
        streams = any(sequence.job.streams for sequence in self._running.values())
        return self._stub.Follow(pb.FollowRequest(batches=batches, only_ends=not streams))

    async def _call(
        self, method: str, answers: AsyncIterable[Answer], batches: list[pb.CachedBatch]
    ) -> pb.CachedBatch | None:
        """Deliver the answers to a call that names `batches`, and return what is left of them."""
        try:
            async for answer in answers:
                now = time.monotonic()
                ended = self._deliver(answer.generations, now)
                if answer.batch.size + ended < sum([batch.size for batch in batches]):
                    self._fail_lost(batches, answer.batch)
                self._metrics.count_answer(method, answer, time.monotonic() - now)
                batches = [answer.batch]
        except grpc.aio.AioRpcError as error:
            self._metrics.count_call_failure(method)
            await self._abandon(batches, error)
            return None
        return await self._drop_cancelled(method, batches[0]) if batches[0].size else None

    def _fail_lost(self, before: list[pb.CachedBatch], after: pb.CachedBatch) -> None:
        for key in {key for batch in before for key in batch.request_ids}.difference(after.request_ids):
            if lost := self._running.get(key):
                self._fail([key], IncompleteStream() if lost.job.streams else Incomplete())

    def _deliver(self, generations: Iterable[pb.Generation], now: float) -> int:
        """Returns how many sequences ended."""
        ended = 0
        for generation in generations:
            last, failed = generation.HasField("generated_text"), generation.HasField("error")
            ended += last or failed
            sequence = self._running.get(generation.request_id)
            if sequence is None:
                continue
            if failed:
                kind = InvalidInput if generation.error.invalid else GenerationFailed
                self._fail([generation.request_id], kind(generation.error.message))
                continue
            sequence.generations.append(generation)
            if not sequence.first_token_at:
                sequence.begin(generation.first_token, now)
                self._metrics.count_first_token(sequence)
            job = sequence.job
            if last:
                del self._running[generation.request_id]
                sequence.end, sequence.ended_at = generation.generated_text, now
                job.unfinished -= 1
            if job.streams or not job.unfinished:
                job.wake()
        if ended:
            self._admit_soon()
        return ended

    async def _drop_cancelled(self, method: str, batch: pb.CachedBatch) -> pb.CachedBatch | None:
        wanted = [key for key in batch.request_ids if key in self._running]
        if len(wanted) == batch.size:
            return batch
        try:
            with self._metrics.batch_filter_duration.labels(method).time():
                if wanted:
                    request = pb.FilterBatchRequest(batch_id=batch.id, request_ids=wanted)
                    return (await self._stub.FilterBatch(request)).batch
                await self._stub.ClearCache(pb.ClearCacheRequest(id=batch.id))
        except grpc.aio.AioRpcError as error:
            await self._abandon([batch], error)
        return None

    async def _abandon(self, batches: list[pb.CachedBatch], error: grpc.aio.AioRpcError) -> None:
        if is_loss(error):
            self._outages.begin()
            raise asyncio.CancelledError  # as every other task of the lost shard is
        for batch in batches:
            self._fail(batch.request_ids, GenerationFailed(error.details() or error.code().name))
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self._stub.ClearCache(pb.ClearCacheRequest(id=batch.id))

    def _fail(self, keys: Iterable[int], error: ApiError) -> None:
        for key in keys:
            if sequence := self._running.get(key):
                sequence.job.fail(error)
                self.cancel(sequence.job)


async def _once(call: Awaitable[Answer]) -> AsyncIterator[Answer]:
    yield await call
