"""Calls that the shard answers on threads of its own: embedding prompts, and checking images."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from tgi_router.backend.outages import Outages
from tgi_router.http.errors import GenerationFailed, InvalidInput

T = TypeVar("T")


class LimitedCalls:
    """At most `most` are open at once."""

    def __init__(self, outages: Outages, most: int) -> None:
        self._outages = outages
        self._free_calls = asyncio.Semaphore(most)

    async def make(self, send: Callable[[], Awaitable[T]]) -> T:
        """The shard finishes a call even if our client leaves, so the call counts as open until then."""
        await self._free_calls.acquire()
        call = asyncio.create_task(self._outages.repeat(send))
        call.add_done_callback(self._release)
        try:
            return await asyncio.shield(call)
        except grpc.aio.AioRpcError as error:
            kind = InvalidInput if error.code() == grpc.StatusCode.INVALID_ARGUMENT else GenerationFailed
            raise kind(error.details() or error.code().name) from None

    def _release(self, call: asyncio.Task[Any]) -> None:
        self._free_calls.release()
        if not call.cancelled():
            call.exception()  # or asyncio would log it, if the client has left
