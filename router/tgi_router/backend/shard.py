"""The connection to rank 0, and what it says of the model."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from tgi_backends.options.schema import Options
from tgi_backends.specs.vision import VisionSpec
from tgi_proto.v3 import generate_pb2 as pb
from tgi_proto.v3.generate_pb2_grpc import TextGenerationServiceStub as Stub
from tgi_router.settings import StartError

T = TypeVar("T")

_RETRY_SECONDS = 0.1
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),  # keeps the buffer small, so that the engine pauses soon if we stop reading
    ("grpc.client_idle_timeout_ms", 2**31 - 1),  # never, so that a closed connection means a lost shard
    # The socket appears when the model has loaded, and the default back-off would add seconds to the start.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)


class Model:
    """What the shards serve. Their kernels can change with a restart, since they are checked again."""

    def __init__(self, info: pb.InfoResponse, limits: pb.WarmupResponse) -> None:
        self.embeds = info.task == "embed"  # and so does not generate
        self.has_encoder = info.task == "text2text"
        self.vocab_size, self.device_type = info.vocab_size, info.device_type
        self.loads_adapters = info.loads_adapters
        self.vision = _read_vision(info.vision) if info.HasField("vision") else None
        # As the router before this one left them, if the shards have outlived one.
        at_start = [pb.NamedAdapter(name=name) for name in info.adapter_ids]
        self.first_adapters = info.adapter_names.adapters[:] if info.HasField("adapter_names") else at_start
        self.adapter_ids = [one.name for one in self.first_adapters]
        self.max_input_tokens, self.max_total_tokens = limits.max_input_tokens, limits.max_total_tokens
        self.capacity = limits.max_supported_total_tokens  # of the KV cache, in tokens
        self.restarts, self._instance = 0, info.instance
        self.update(info)

    def update(self, info: pb.InfoResponse) -> None:
        self.kernels, self.kernel_fallbacks = info.kernels, dict(sorted(info.kernel_fallbacks.items()))
        self.notice_instance(info.instance)

    def notice_instance(self, instance: int) -> None:
        """A shard draws this number at its start. Only a new one proves a restart: a lost connection does not."""
        self.restarts += instance != self._instance
        self._instance = instance


def _read_vision(wire: pb.Vision) -> VisionSpec:
    rewrites = tuple((one.pattern, one.replacement) for one in wire.rewrites)
    return VisionSpec(wire.model_type, wire.token_id, wire.placeholder, wire.marker, rewrites, wire.adds_special_tokens)


def open_channel(settings: Options) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"unix:{settings.master_shard_uds_path}", options=CHANNEL_OPTIONS)


def is_loss(error: grpc.aio.AioRpcError) -> bool:
    """Whether the shard has gone, or is going, with all that it held."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


async def retry_while_lost(calls: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await calls()
        except grpc.aio.AioRpcError as error:
            if not is_loss(error):
                raise
        await asyncio.sleep(_RETRY_SECONDS)


async def warm_up(stub: Stub, settings: Options) -> Model:
    """Waits for the shard as long as it takes to load."""
    limits = pb.WarmupRequest(max_input_tokens=settings.max_input_tokens, max_total_tokens=settings.max_total_tokens)

    async def ask() -> tuple[pb.InfoResponse, pb.WarmupResponse]:
        await stub.ClearCache(pb.ClearCacheRequest(), wait_for_ready=True)
        return await stub.Info(pb.InfoRequest()), await stub.Warmup(limits)

    try:
        info, fitted = await retry_while_lost(ask)
    except grpc.aio.AioRpcError as error:
        raise StartError(f"Warm-up failed: {error.details()}") from None
    if not info.vocab_size:
        raise StartError(f"{settings.master_shard_uds_path} is not a Lightshard shard: use TGI's router with TGI's.")
    return Model(info, fitted)
