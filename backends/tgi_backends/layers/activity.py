"""What this process's rank is doing, for a thread that watches it. Working threads only set fields."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Activity:
    steps: int = 0
    idle: bool = False  # rank 0 has nothing to compute
    in_collective: bool = False
    is_ahead: Callable[[], bool] | None = None  # for exchanges inside a replay, which Python does not see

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
