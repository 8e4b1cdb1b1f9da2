"""What all requests share: the settings, the tokenizer, the shard's clients and the metrics."""

import contextlib
from importlib.metadata import PackageNotFoundError, version

import grpc

from tgi_backends.options.schema import Options
from tgi_backends.text.chat import Chat
from tgi_backends.text.tokenizer import Tokenizer
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.adapters import Adapters
from tgi_router.backend.dispatcher import Dispatcher
from tgi_router.backend.embedder import Embedder
from tgi_router.backend.images import ImageExpander
from tgi_router.backend.outages import Outages
from tgi_router.backend.shard import Model, Stub, is_loss
from tgi_router.http.bodies import BodyBudget
from tgi_router.http.errors import InvalidInput
from tgi_router.telemetry.metrics import Metrics
from tgi_router.telemetry.tracing import Tracing
from tgi_router.telemetry.unknown_fields import UnknownFields
from tgi_router.workers import Workers

_STATUS_TIMEOUT_SECONDS = 5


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
        self.tokenizer = tokenizer
        self.chat = chat
        self.tracing = tracing
        self.metrics = Metrics(model)
        self.unknown_fields = UnknownFields()
        self._stub = Stub(channel)
        self.outages = Outages(channel, model)
        self.dispatcher = Dispatcher(self._stub, self.outages, self.metrics, settings.max_batch_size)
        self.adapters = Adapters(self._stub, self.outages, model)
        self.embedder = Embedder(self._stub, self.outages)
        self.image_expander = ImageExpander(self._stub, self.outages)
        self.free_places = settings.max_concurrent_requests  # each sequence in flight takes one
        self.body_budget = BodyBudget(settings.max_concurrent_requests * settings.payload_limit)
        # Two sets, so that no prompt waits for a large answer.
        self.input_workers = Workers(settings.validation_workers, "validation")
        self.answer_workers = Workers(settings.validation_workers, "answers")
        self.version = _version()
        self.fingerprint = f"{self.version}-{settings.docker_label or 'native'}"
        compute_type = settings.compute_type or ("cpu" if model.device_type == "cpu" else "gpu+optimized")
        self.compute_type = compute_type.encode("unicode_escape").decode()  # it goes into a header

    def check_sequence_count(self, count: int) -> None:
        """Refuse a request that even an idle server has no room for."""
        if count > (limit := self.settings.max_concurrent_requests):
            problem = f"the request needs {count} sequences at once, and the server runs at most {limit}"
            raise InvalidInput(problem, flag="--max-concurrent-requests")

    async def is_healthy(self) -> bool:
        if not self.outages.ongoing:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self._stub.Health(pb.HealthRequest(), timeout=_STATUS_TIMEOUT_SECONDS)
                return True
        return False

    async def render_metrics(self) -> bytes:
        try:
            self.metrics.count_stats(await self._stub.Stats(pb.StatsRequest(), timeout=_STATUS_TIMEOUT_SECONDS))
        except grpc.aio.AioRpcError as error:
            if is_loss(error):  # a shard that is only slow keeps its last figures
                self.metrics.empty_shard()
        return self.metrics.render(self.dispatcher.waiting, min(self.dispatcher.reserved_tokens, self.model.capacity))


def _version() -> str:
    try:
        return version("lightshard")
    except PackageNotFoundError:  # run from a source tree
        return "0+unknown"
