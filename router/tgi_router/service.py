"""What the routes share."""

import asyncio
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import TypeVar

import grpc

from tgi_backends.options.schema import Options
from tgi_backends.text.chat import Chat
from tgi_backends.text.tokenizer import Tokenizer
from tgi_router.backend.dispatcher import Batcher
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Model, Stub
from tgi_router.lanes import Lanes
from tgi_router.telemetry.metrics import Metrics
from tgi_router.telemetry.tracing import Tracing

T = TypeVar("T")

_EMBEDDING_CALLS = 128  # half of the shard's threads, so that /health always finds one
# `Lanes` measures work in bytes to tokenise. Writing one token of an answer costs about as much as this many.
_BYTES_PER_TOKEN = 8


class Service:
    def __init__(
        self,
        settings: Options,
        model: Model,
        channel: grpc.aio.Channel,
        tokenizer: Tokenizer,
        chat: Chat,
        tracing: Tracing | None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.stub = Stub(channel)
        self.outages = Outages(channel, model)
        self.tokenizer = tokenizer
        self.chat = chat
        self.tracing = tracing
        self.metrics = Metrics(model)
        self.batcher = Batcher(self.stub, self.outages, self.metrics, settings.max_batch_size)
        self.free_places = settings.max_concurrent_requests
        self.embedding_places = asyncio.Semaphore(_EMBEDDING_CALLS)
        self.version = _version()
        self.fingerprint = f"{self.version}-{settings.docker_label or 'native'}"
        compute_type = settings.compute_type or ("cpu" if model.device_type == "cpu" else "gpu+optimized")
        self.compute_type = compute_type.encode("unicode_escape").decode()  # it goes into a header
        self._workers = Lanes(settings.validation_workers, "validation")
        self._writers = Lanes(settings.validation_workers, "answers")

    async def prepare(self, size: int, work: Callable[[], T]) -> T:
        """Run work that grows with a body of `size` bytes without holding up anyone's tokens."""
        return await self._workers.run(size, work)

    async def write(self, tokens: int, work: Callable[[], T]) -> T:
        """The same for an answer of `tokens` tokens, on threads that no prompt waits for."""
        return await self._writers.run(tokens * _BYTES_PER_TOKEN, work)


def _version() -> str:
    try:
        return version("lightshard")
    except PackageNotFoundError:  # run from a source tree
        return "0+unknown"
