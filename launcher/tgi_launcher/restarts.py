"""`--max-restarts`: how many faults are survived before the launcher gives up."""

from loguru import logger

from tgi_launcher.errors import Fault, LaunchError

_WINDOW_MINUTES = 10


class Restarts:
    def __init__(self, most: int) -> None:
        # Faults age by time in service. By the clock, a model that loads slowly and crashes would restart for ever.
        self.served_seconds = 0.0
        self._most = most
        self._recent: list[float] = []  # `served_seconds` at each fault

    def allow(self, fault: Fault, what: str) -> None:
        """Log the fault and that `what` restarts, or raise a LaunchError if it may not."""
        if not self._most or (fault.is_refusal and not self.served_seconds):
            raise LaunchError(str(fault))
        self._recent = [at for at in self._recent if self.served_seconds - at < 60 * _WINDOW_MINUTES]
        if len(self._recent) >= self._most:
            raise LaunchError(f"{fault} Giving up after {self._most} restart(s) in a short time (--max-restarts).")
        self._recent.append(self.served_seconds)
        logger.error("{} Restarting {} ({} of {}).", fault, what, len(self._recent), self._most)
