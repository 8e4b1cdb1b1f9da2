"""Threads for work that would hold up the event loop. Each size of work has its own, so small never waits for large."""

import asyncio
import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tgi_router.memory import run_and_trim

T = TypeVar("T")

# Work up to the first size is done at once, since a trip to another thread costs as much. Past the last size it takes
# much memory, and so gets fewer threads.
_SIZES = (2048, 16_384, 262_144)


class Workers:
    def __init__(self, count: int, name: str) -> None:
        self._pools = [
            (asyncio.Semaphore(threads), ThreadPoolExecutor(threads, name))
            for threads in (count, count, max(count // 2, 1))
        ]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`work` costs about as much as tokenising `size` bytes."""
        size_class = bisect.bisect_left(_SIZES, size)
        if not size_class:
            return work()
        free_threads, pool = self._pools[size_class - 1]
        # Waiting is done here, since the executor's queue would keep the bodies of clients that have left.
        async with free_threads:
            return await asyncio.get_running_loop().run_in_executor(pool, run_and_trim, size, work)
