"""Telling a rank that is stuck from one that is idle, slow, or waiting for the stuck one."""

import contextlib
import time
from collections.abc import Sequence

import psutil

from tgi_launcher.children import Child


class Clock:
    """Counts only the time in which the launcher ran, so that a host that wakes from suspension sees no stall."""

    def __init__(self, stall_timeout: float) -> None:
        self.timeout = stall_timeout or float("inf")
        self.interval = min(max(self.timeout / 10, 0.05), 1.0)  # seconds between heartbeats, and between checks of them
        self.now = 0.0
        self._real = time.monotonic()

    def advance(self) -> float:
        """Bring `now` up to date, and return the seconds that it gained."""
        before, self._real = self._real, time.monotonic()
        elapsed = min(self._real - before, 2 * self.interval)
        self.now += elapsed
        return elapsed

    def has_expired(self, since: float, timeouts: float = 1) -> bool:
        """Whether that many stall timeouts have passed."""
        return self.now - since > timeouts * self.timeout + self.interval


class Liveness:
    """When a rank last gave each sign of life."""

    def __init__(self, child: Child, clock: Clock) -> None:
        self.child = child
        self.heard_at = clock.now  # any heartbeat
        self.healthy_at = clock.now  # it made progress, or waited for other ranks
        self.moved_at = clock.now  # it made progress
        self._clock = clock
        self._usage: object = None
        self._was_waiting = False
        self._looked_at = clock.now

    def update(self) -> None:
        now, heartbeat = self._clock.now, self.child.status.pop("heartbeat", None)
        if heartbeat == "blocked" and not self.child.ready:
            heartbeat = "waiting"  # perhaps for a rank that is still compiling or tuning
        if heartbeat:
            self._was_waiting = heartbeat == "waiting"
        # A rank that waits in NCCL or CUDA uses CPU time, which `_is_loading` would take for progress.
        is_waiting = self._was_waiting and (heartbeat or not self._clock.has_expired(self.heard_at, 0.25))
        if not self.child.ready and not is_waiting and self._is_loading():
            heartbeat, self._was_waiting = "moving", False
        if heartbeat:
            self.heard_at = now
        if heartbeat in ("moving", "waiting"):
            self.healthy_at = now
        if heartbeat == "moving":
            self.moved_at = now

    def _is_loading(self) -> bool:
        """Judged by its use of CPU and memory, since a long import can keep its heartbeat's thread from running."""
        if self._clock.now - self._looked_at < self._clock.interval:
            return False
        before, self._looked_at = self._usage, self._clock.now
        with contextlib.suppress(OSError, psutil.Error):
            self._usage = _usage(self.child.process.pid)
        return self._usage != before


def _usage(pid: int) -> object:
    """Counters that change while a process works, but not when its libraries' background threads wake."""
    process = psutil.Process(pid)
    if not psutil.LINUX:
        return process.cpu_times()
    # On Linux, a process's context switches are those of its main thread.
    main = next((thread for thread in process.threads() if thread.id == pid), None)
    helpers = [helper.cpu_times() for helper in process.children(recursive=True)]  # such as a compiler
    return main, process.num_ctx_switches(), process.memory_info().rss, helpers


def is_deadlock(moved_at: float, clock: Clock) -> bool:
    """`moved_at` is the last progress on any host. This waits longer than `find_stalled`, which names a culprit."""
    return clock.has_expired(moved_at, 1.5)


def find_stalled(ranks: Sequence[Liveness], clock: Clock) -> Child | None:
    stalled = [rank for rank in ranks if clock.has_expired(rank.healthy_at)]
    if not stalled:
        return None
    # On GPUs, a rank that waits for a frozen one looks busy. Only the frozen one has no heartbeat.
    silent = [rank for rank in ranks if clock.has_expired(rank.heard_at, 0.5)]
    return min(silent or stalled, key=lambda rank: rank.healthy_at).child
