"""Sends sequences to the shard and hands their tokens back, all on one Generate call. The engine does the batching.

If the call ends, the shard has lost what it ran. Those sequences are sent to the next shard, with their output so far.
"""

import asyncio
import itertools
import time
from typing import Protocol

import grpc
from loguru import logger

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Files, Job, Sequence, read_tokens
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Stub
from tgi_router.http.errors import GenerationFailed, InvalidInput

_MOST_OVERTAKES = 8  # times that the oldest waiting sequence is passed, before it goes next whatever its priority
_IMAGE_BYTES = 16 << 20  # past which a message takes no more requests, since each side holds copies of it


class Observer(Protocol):
    """What the metrics are told."""

    def count_sent(self, sequences: int, joins_others: bool, seconds: float) -> None: ...
    def count_first_token(self, sequence: Sequence) -> None: ...
    def count_outputs(self, steps: pb.Steps, seconds: float) -> None: ...
    def count_lost_call(self) -> None: ...


class Dispatcher:
    def __init__(self, stub: Stub, outages: Outages, observer: Observer, max_batch_size: int | None) -> None:
        self._stub = stub
        self._outages = outages
        outages.on_change = self._start_over
        self._observer = observer
        self._max_batch_size = max_batch_size
        self._ids = itertools.count()
        self._waiting: dict[int, Sequence] = {}  # by id, oldest first
        self._running: dict[int, Sequence] = {}
        self._cancelled: list[int] = []  # that the shard has yet to hear of
        self._suspects: list[Sequence] = []  # the shards crashed while reading their prompts, perhaps because of one
        self._call: asyncio.Task[None] | None = None
        self._has_commands = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def reserved_tokens(self) -> int:
        """The most that the running sequences can come to hold."""
        return sum(one.prompt_length + one.request.stopping_parameters.max_new_tokens for one in self._running.values())

    def submit(self, job: Job, streams: bool) -> None:
        job.queued_at = time.monotonic()
        for sequence in job.sequences:
            sequence.request.id, sequence.request.streamed = next(self._ids), streams
            self._waiting[sequence.request.id] = sequence
        self._send_soon()

    def cancel(self, job: Job) -> None:
        for sequence in job.sequences:
            self._waiting.pop(sequence.request.id, None)
            if self._running.pop(sequence.request.id, None):
                self._cancelled.append(sequence.request.id)
        self._send_soon()

    def _send_soon(self) -> None:
        if not (self._waiting or self._cancelled):
            return
        self._has_commands.set()
        if self._call:
            return
        if self._outages.may_send():
            self._call = asyncio.create_task(self._run_call())
        elif error := self._outages.reason_to_fail(crashes=0):
            for sequence in self._waiting.values():
                sequence.job.fail(error)

    async def _run_call(self) -> None:
        try:
            while self._suspects:
                await self._try_alone(self._suspects.pop(0))
            call = self._stub.Generate()
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send_commands(call))
                try:
                    async for outputs in call:
                        self._deliver(outputs)
                finally:
                    call.cancel()
                raise EOFError
        # The status is no guide: a write to a dead shard can turn UNAVAILABLE into INTERNAL.
        except* (grpc.aio.AioRpcError, asyncio.InvalidStateError, EOFError):
            self._observer.count_lost_call()
        except* Exception:
            logger.exception("The call to the shard failed")
        self._outages.begin()

    async def _try_alone(self, suspect: Sequence) -> None:
        """Compute one token and drop it. If this prompt crashes the shards again, no other request is running."""
        key = suspect.request.id
        if key not in self._waiting:
            return
        self._running[key] = self._waiting.pop(key)
        commands = pb.Commands(add=[suspect.request])
        commands.add[0].images.extend(suspect.images)
        commands.add[0].stopping_parameters.max_new_tokens = 1
        call = self._stub.Generate()
        await call.write(commands)
        await call.read()
        call.cancel()
        if self._running.pop(key, None):
            self._waiting = {key: suspect} | self._waiting

    async def _send_commands(self, call: grpc.aio.StreamStreamCall) -> None:
        """Requests and cancellations that arrive during one write go out together in the next."""
        while True:
            self._has_commands.clear()
            now, joins_others = time.monotonic(), bool(self._running)
            commands = pb.Commands(cancel=self._cancelled)
            self._cancelled = []
            self._admit(commands, now)
            if commands.add:
                self._observer.count_sent(len(commands.add), joins_others, time.monotonic() - now)
            if commands.add or commands.cancel:
                await call.write(commands)
            del commands  # it may hold images
            await self._has_commands.wait()

    def _admit(self, commands: pb.Commands, now: float) -> None:
        """Add what may run now. The choices of one prompt share its images."""
        images: Files = ()
        size, limit = 0, self._max_batch_size
        while self._waiting and (limit is None or len(self._running) < limit):
            oldest = next(iter(self._waiting.values()))
            if size > _IMAGE_BYTES and oldest.images is not images:
                self._has_commands.set()
                return
            sequence = oldest if limit is None else self._choose(oldest)
            self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
            sequence.sent_at = now
            commands.add.append(sequence.remaining_request())
            if images and sequence.images is images:
                commands.add[-1].repeats_images = True
            elif images := sequence.images:
                commands.add[-1].images.extend(images)
                size += sum(map(len, images))

    def _choose(self, oldest: Sequence) -> Sequence:
        """By priority and then by arrival, but a sequence that a crash interrupted gets its place back."""
        if oldest.crashes or oldest.overtaken >= _MOST_OVERTAKES:
            return oldest
        oldest.overtaken += 1
        return min(self._waiting.values(), key=lambda sequence: sequence.request.priority)

    def _deliver(self, outputs: pb.Outputs) -> None:
        """Output for a sequence that is not running was on its way when that was cancelled."""
        now, tokens, end = time.monotonic(), read_tokens(outputs.tokens), 0
        jobs: dict[Job, None] = {}  # that got tokens, in order
        for key, count in zip(outputs.request_ids[:], outputs.token_counts[:], strict=True):
            end += count
            if sequence := self._running.get(key):
                sequence.tokens += tokens[end - count : end]
                jobs[sequence.job] = None
        for details in outputs.details:
            if sequence := self._running.get(details.request_id):
                self._deliver_details(sequence, details, now)
        self._observer.count_outputs(outputs.steps, time.monotonic() - now)
        for job in jobs:
            if job.on_tokens:
                job.on_tokens()

    def _deliver_details(self, sequence: Sequence, details: pb.Generation, now: float) -> None:
        job = sequence.job
        sequence.top_tokens += details.top_tokens
        if details.HasField("first_token") and not sequence.first_token_at:  # a resumed sequence has a second one
            sequence.begin(details, now)
            self._observer.count_first_token(sequence)
        if details.HasField("error"):
            job.fail((InvalidInput if details.error.invalid else GenerationFailed)(details.error.message))
            self.cancel(job)
        elif details.HasField("generated_text"):
            del self._running[details.request_id]
            sequence.end, sequence.ended_at = details.generated_text, now
            job.unfinished -= 1
            if not job.unfinished:
                job.wake()
            self._send_soon()

    def _start_over(self) -> None:
        """The shards have gone or come back. What they ran returns to the head of the queue."""
        if self._call:
            self._call.cancel()
        lost, self._running, self._cancelled, self._call = self._running, {}, [], None
        self._waiting = lost | self._waiting
        for sequence in lost.values():
            sequence.crashes += 1
            if error := self._outages.reason_to_fail(sequence.crashes):
                sequence.job.fail(error)
                self.cancel(sequence.job)
        if len(lost) > 1:
            self._suspects += [sequence for sequence in lost.values() if not sequence.first_token_at]
        self._send_soon()
