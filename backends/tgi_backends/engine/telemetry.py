"""What the engine counts and times for its operators."""

import threading
from collections import deque
from dataclasses import dataclass

from tgi_backends.engine.requests import StepTime

_STEPS_KEPT = 1024


@dataclass
class Counts:
    """Since the engine started, as in `EngineStats`."""

    prompt_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


class StepTimes:
    """Written by the engine's thread, and taken by any other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._times: deque[StepTime] = deque(maxlen=_STEPS_KEPT)

    def add(self, time: StepTime) -> None:
        with self._lock:
            self._times.append(time)

    def take(self) -> list[StepTime]:
        with self._lock:
            times = list(self._times)
            self._times.clear()
        return times
