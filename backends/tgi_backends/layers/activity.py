"""What this process's rank is doing, for a thread that watches it. Working threads only set fields."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Activity:
    steps: int = 0
    idle: bool = False  # rank 0 has nothing to compute
    in_collective: bool = False
    # NCCL's calls return at once. The wait for other ranks then hides in whichever call next waits for the GPU.
    queues_collectives: bool = False
    is_ahead: Callable[[], bool] | None = None  # whether it waits in a C++ collective, which Python does not see
    _cpu_clock: int | None = None

    def count_this_threads_time(self) -> None:
        """Take this thread's CPU time for progress, since a step may take minutes. Not on a GPU, where waits spin."""
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    @property
    def seconds_computed(self) -> float:
        try:
            return 0 if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        except OSError:  # the thread has ended
            return 0

    @property
    def waits_for_others(self) -> bool:
        return self.in_collective or bool(self.is_ahead and self.is_ahead())

    def __enter__(self) -> None:
        """Around a call that returns only when other ranks have made it."""
        self.in_collective = True

    def __exit__(self, *_: object) -> None:
        self.in_collective = False


# A process is what stalls and is restarted, and it is watched from before its model exists.
ACTIVITY = Activity()
