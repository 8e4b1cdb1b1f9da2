"""A thread that tells our launcher what this rank is doing, so that it can tell a stalled rank from a slow one."""

import os
import sys
import threading
import time
import traceback

from tgi_backends.common.channel import Heartbeat, tell_launcher
from tgi_backends.layers.activity import ACTIVITY

_INTERVAL_VARIABLE = "LIGHTSHARD_HEARTBEAT"  # in seconds; TGI's launcher does not set it
_LEAST_SHARE = 0.1  # of a core, for a rank to count as computing


def start_heartbeat() -> None:
    if interval := os.environ.get(_INTERVAL_VARIABLE):
        threading.Thread(target=_beat, args=(float(interval),), name="heartbeat", daemon=True).start()


class ActivityMonitor:
    """Says what this rank has done since the last sample. It makes no CUDA call, since those may hang too."""

    def __init__(self, interval: float, main_thread: threading.Thread) -> None:
        self._interval = interval
        self._thread = main_thread
        self._steps, self._seconds = ACTIVITY.steps, ACTIVITY.seconds_computed
        self._stack: object = None

    def sample(self) -> Heartbeat:
        steps, self._steps = self._steps, ACTIVITY.steps
        seconds, self._seconds = self._seconds, ACTIVITY.seconds_computed
        stack, self._stack = self._stack, _stack_of(self._thread)
        if ACTIVITY.idle or steps != self._steps:
            return "moving"
        if ACTIVITY.waits_for_others:
            return "waiting"
        if self._seconds - seconds > _LEAST_SHARE * self._interval:
            return "moving"
        # CUDA spins while it waits, so a thread that is stuck there uses as much CPU time as one that works.
        return "blocked" if ACTIVITY.queues_collectives and stack == self._stack else "busy"


def _stack_of(thread: threading.Thread) -> object:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame and [(each.f_code, each.f_lasti) for each, _ in traceback.walk_stack(frame)]


def _beat(interval: float) -> None:
    monitor = ActivityMonitor(interval, threading.main_thread())
    while True:
        time.sleep(interval)
        tell_launcher(heartbeat=monitor.sample())
