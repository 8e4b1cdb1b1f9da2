"""The connection to rank 0, and what it says of the model."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import grpc

from tgi_backends.options.schema import Options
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


@dataclass
class Kernels:
    """What the shards run on. Restarted shards check their kernels again, so this can change."""

    name: str = ""
    fallbacks: dict[str, str] = field(default_factory=dict)

    def update(self, info: pb.InfoResponse) -> None:
        self.name, self.fallbacks = info.kernels, dict(sorted(info.kernel_fallbacks.items()))


@dataclass
class Restarts:
    """Told by the shard's instance number, since a connection can also end for other reasons."""

    instance: int = 0
    count: int = 0

    def notice(self, instance: int) -> None:
        self.count += instance != self.instance
        self.instance = instance


@dataclass(frozen=True)
class Model:
    embeds: bool  # and so does not generate
    vocab_size: int
    device_type: str
    max_input_tokens: int
    max_total_tokens: int
    adapter_ids: tuple[str, ...] = ()
    kernels: Kernels = field(default_factory=Kernels)
    restarts: Restarts = field(default_factory=Restarts)


def open_channel(settings: Settings) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"unix:{settings.master_shard_uds_path}", options=CHANNEL_OPTIONS)


def is_loss(error: grpc.aio.AioRpcError) -> bool:
    """Whether the shard has gone, or is going, with all that it held."""
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


async def outlast_losses(calls: Callable[[], Awaitable[T]]) -> T:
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
        info, fitted = await outlast_losses(ask)
    except grpc.aio.AioRpcError as error:
        raise StartError(f"Warm-up failed: {error.details()}") from None
    if not info.vocab_size:
        raise StartError(f"{settings.master_shard_uds_path} is not a Lightshard shard: use TGI's router with TGI's.")
    model = Model(
        info.task == "embed",
        info.vocab_size,
        info.device_type,
        fitted.max_input_tokens,
        fitted.max_total_tokens,
        tuple(info.adapter_ids),
        restarts=Restarts(info.instance),
    )
    model.kernels.update(info)
    return model
