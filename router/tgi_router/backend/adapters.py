"""Which weights each adapter's name stands for.

The shard knows a loaded adapter by a key that is new with every load. A job keeps the key that its name had when it was
submitted, and the shard keeps those weights until that job ends, even across a restart.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc
from loguru import logger

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Job
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Model, Stub, is_loss
from tgi_router.http.errors import ApiError, BodyError, GenerationFailed, InvalidInput


@dataclass(eq=False)
class _Version:
    name: str
    source: pb.LoadAdapterRequest | None = None  # what loads it again; None for one of --lora-adapters
    jobs: set[Job] = field(default_factory=set)
    lost: str = ""  # why it could not be loaded again after a restart


class Adapters:
    """Only for the event loop's thread. Others read `Model.adapter_ids`, which is replaced whole."""

    def __init__(self, stub: Stub, outages: Outages, model: Model) -> None:
        self._stub, self._outages, self._model = stub, outages, model
        if model.loads_adapters:
            outages.restore = self._restore
        self._current = {
            one.name: _Version(one.name, one.source if one.HasField("source") else None, lost=one.lost)
            for one in model.first_adapters
        }
        self._retired: set[_Version] = set()  # replaced or unloaded, and still in use
        self._by_job: dict[Job, set[_Version]] = {}
        self._loading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def names(self) -> list[str]:
        """Of those that can serve."""
        return [name for name, version in self._current.items() if not version.lost]

    def pin(self, job: Job) -> None:
        """Give each of a job's sequences its adapter's present weights, until `release`."""
        requests = [sequence.request for sequence in job.sequences if sequence.request.adapter_id]
        for request, version in [(request, self._usable(request.adapter_id)) for request in requests]:
            if version.source:
                request.adapter_key = version.source.key
                version.jobs.add(job)
                self._by_job.setdefault(job, set()).add(version)

    def release(self, job: Job) -> None:
        for version in self._by_job.pop(job, ()):
            version.jobs.remove(job)
            self._free_if_unused(version)

    async def load(self, name: str, path: str, replaces: bool) -> None:
        """It goes on if the client leaves, since the shard does."""
        await asyncio.shield(self._start(self._load(name, path, replaces)))

    async def unload(self, name: str) -> None:
        await asyncio.shield(self._start(self._unload(name)))

    def _usable(self, name: str) -> _Version:
        if not (version := self._current.get(name)):
            raise InvalidInput(f"the adapter {name!r} has just been unloaded")
        if version.lost:
            raise GenerationFailed(version.lost)
        return version

    async def _unload(self, name: str) -> None:
        async with self._loading:
            if name not in self._current:
                raise BodyError(404, f"No adapter named {name!r} is loaded. /v1/models lists those that are.")
            await self._assign(name, None)
        logger.info("Unloaded the adapter {!r}", name)

    async def _load(self, name: str, path: str, replaces: bool) -> None:
        async with self._loading:
            if name in self.names and not replaces:
                raise BodyError(400, f"The adapter {name!r} has already been loaded. Set `load_inplace` to replace it.")
            key = f"{name}@{secrets.token_hex(8)}"
            answer = await self._outages.repeat(partial(self._load_once, pb.LoadAdapterRequest(key=key, path=path)))
            if answer.problem:
                raise BodyError(404 if answer.not_found else 400, answer.problem)
            source = pb.LoadAdapterRequest(key=key, path=answer.path, digest=answer.digest)
            await self._assign(name, _Version(name, source))
        logger.info("Loaded the adapter {!r} from {!r}", name, answer.path)

    async def _load_once(self, request: pb.LoadAdapterRequest) -> pb.LoadAdapterResponse:
        """An adapter that crashed the shards would do so again, and a second crash fails the running requests."""
        try:
            answer: pb.LoadAdapterResponse = await self._stub.LoadAdapter(request)
        except grpc.aio.AioRpcError as error:
            if is_loss(error):
                self._outages.begin()
                raise GenerationFailed("The shards stopped while they loaded the adapter. Load it again.") from None
            raise GenerationFailed(error.details() or error.code().name) from None
        return answer

    async def _assign(self, name: str, version: _Version | None) -> None:
        old = self._current.pop(name, None)
        if version:
            self._current[name] = version
        self._model.adapter_ids = list(self._current)
        if old and old.source:
            self._retired.add(old)
            self._free_if_unused(old)
        with contextlib.suppress(ApiError, grpc.aio.AioRpcError):  # the next shards are told by `_restore`
            await self._outages.repeat(self._send_names)

    async def _send_names(self) -> None:
        """So that they outlive this router too."""
        named = [pb.NamedAdapter(name=one.name, source=one.source, lost=one.lost) for one in self._current.values()]
        await self._stub.NameAdapters(pb.AdapterNames(adapters=named))

    def _free_if_unused(self, version: _Version) -> None:
        if version in self._retired and version.source and not version.jobs:
            self._retired.remove(version)
            self._start(self._free(pb.UnloadAdapterRequest(key=version.source.key)))

    async def _free(self, request: pb.UnloadAdapterRequest) -> None:
        with contextlib.suppress(ApiError, grpc.aio.AioRpcError):  # shards that have gone hold nothing
            await self._outages.repeat(partial(self._stub.UnloadAdapter, request))

    async def _restore(self) -> None:
        """Load into new shards all that the old ones held. An adapter that cannot be keeps its name, and fails."""
        for version in [*self._current.values(), *self._retired]:
            if version.source and not version.lost:
                answer = await self._stub.LoadAdapter(version.source)
                if answer.problem:
                    version.lost = f"A restart lost the adapter {version.name!r}. {answer.problem} Load it again."
                    logger.error("{}", version.lost)
                    for job in version.jobs:
                        job.fail(GenerationFailed(version.lost))
        await self._send_names()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the event loop's own reference is weak
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would log it, if the client has left
