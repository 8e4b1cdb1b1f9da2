"""Threads for work that would hold up the event loop. Each size of work has its own, so small never waits for large."""

import asyncio
import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tgi_router.memory import run_and_trim

T = TypeVar("T")

# Up to the first size, tokenising costs about as much as a trip to another thread. Past the last, it takes much memory.
_SIZES = (2048, 16_384, 262_144)


class Lanes:
    def __init__(self, workers: int, name: str) -> None:
        self._lanes = [
            (asyncio.Semaphore(threads), ThreadPoolExecutor(threads, name))
            for threads in (workers, workers, max(workers // 2, 1))
        ]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is in bytes of text."""
        lane = bisect.bisect_left(_SIZES, size)
        if not lane:
            return work()
        turn, threads = self._lanes[lane - 1]
        # Waiting is done here, since the executor's queue would keep the bodies of clients that have left.
        async with turn:
            return await asyncio.get_running_loop().run_in_executor(threads, run_and_trim, size, work)
