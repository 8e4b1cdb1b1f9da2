"""The time between the loss of the shards and the start of their successors, which requests wait out."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc
from loguru import logger

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.shard import Model, Stub, is_loss, retry_while_lost
from tgi_router.http.errors import GenerationFailed

T = TypeVar("T")

_MOST_CRASHES = 2  # a request that has seen this many may be their cause


class Outages:
    def __init__(self, channel: grpc.aio.Channel, model: Model) -> None:
        self.on_change: Callable[[], None] = lambda: None  # called when an outage begins, ends or becomes final
        self.restore: Callable[[], Awaitable[None]] | None = None  # prepares new shards, before any request goes on
        self.is_final = False
        self._channel = channel
        self._model = model
        self._stub = Stub(channel)
        self._reconnecting: asyncio.Task[None] | None = None

    @property
    def ongoing(self) -> bool:
        return self.is_final or self._reconnecting is not None

    def begin(self) -> None:
        if not self.ongoing:
            logger.warning("Lost the shards; requests wait for their restart")
            self._reconnecting = asyncio.create_task(self._reconnect())
            self.on_change()

    def give_up(self) -> None:
        """No shards will come."""
        self.is_final = True
        if self._reconnecting:
            self._reconnecting.cancel()
        self.on_change()

    def reason_to_fail(self, crashes: int) -> GenerationFailed | None:
        """Why a request that was running in so many crashes cannot go on, if it cannot."""
        if self.is_final:
            return GenerationFailed("The shards have stopped, and are not being restarted.")
        if crashes >= _MOST_CRASHES:
            return GenerationFailed("The shards crashed twice while this request was running.")
        return None

    def may_send(self) -> bool:
        """Notices shards that went while no call was open, so that the next request is not blamed for the crash."""
        if self._channel.get_state() != grpc.ChannelConnectivity.READY:
            self.begin()
        return not self.ongoing

    async def repeat(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call that is safe to repeat, and make it again if the shards restart meanwhile."""
        crashes = 0
        while not (error := self.reason_to_fail(crashes)):
            if self._reconnecting:
                await asyncio.wait([self._reconnecting])
            elif self.may_send():
                try:
                    return await call()
                except grpc.aio.AioRpcError as failure:
                    if not is_loss(failure):
                        raise
                    crashes += 1
                    self.begin()
        raise error

    async def _reconnect(self) -> None:
        async def greet() -> None:
            await self._stub.Health(pb.HealthRequest(), wait_for_ready=True)  # fails on a shard that is ending
            self._model.update(await self._stub.Info(pb.InfoRequest()))
            if self.restore:
                await self.restore()

        with contextlib.suppress(grpc.aio.AioRpcError):  # requests then meet the same error, and report it
            await retry_while_lost(greet)
        logger.info("The shards are back")
        self._reconnecting = None
        self.on_change()
