"""Clients that send trials and judge the answers."""

import json
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from benchmarks.soak.trials import Trial, Trials

_TIMEOUT = 600
WRONG = "WRONG"


class Clients:
    def __init__(self, address: str, count: int, trials: Trials) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by the trial's kind, and how it ended
        self.complaints: list[str] = []
        self.finished = 0
        self.kills = self.recoveries = 0  # counted by whoever kills ranks
        self._address = address
        self._count = count
        self._trials = trials
        self._lock = threading.Lock()

    def run(self, numbers: range) -> None:
        """Returns when all have ended and every connection is closed."""
        with ThreadPoolExecutor(self._count) as pool:
            list(pool.map(self._work, [iter(numbers)] * self._count))

    def _work(self, numbers: Iterable[int]) -> None:
        with closing(HTTPConnection(self._address, timeout=_TIMEOUT)) as connection:
            for number in numbers:
                trial = self._trials.draw(number)
                try:
                    outcome = self._try(connection, trial)
                except (OSError, HTTPException, ValueError, LookupError) as error:
                    connection.close()
                    self.complaints.append(f"Request {number}, {trial.body[:200]!r}: {type(error).__name__}: {error}")
                    outcome = WRONG
                with self._lock:
                    self.outcomes[trial.kind, outcome] += 1
                    self.finished += 1

    def _try(self, connection: HTTPConnection, trial: Trial) -> str:
        recovered = self.recoveries
        connection.request("POST", trial.path, trial.body, {"content-type": "application/json"})
        if trial.leaves_after is not None:
            if trial.leaves_after:
                with connection.getresponse() as response:
                    for _ in range(trial.leaves_after):
                        response.readline()
            connection.close()
            return "left"
        response = connection.getresponse()
        content = response.read()
        if b"crashed twice" in content and self.kills - recovered >= 2:
            return "424 after two kills"
        if response.status != trial.status:
            raise ValueError(f"status {response.status}: {content[:300]!r}")
        if not trial.read:
            return f"refused with {response.status}"
        if "event-stream" in response.getheader("content-type", ""):
            lines = [line[5:] for line in content.split(b"\n") if line.startswith(b"data:") and line != b"data: [DONE]"]
        else:
            lines = [content]
        if (got := trial.read(list(map(json.loads, lines)))) != trial.expected:
            raise ValueError(f"got {got!r:.300} for {trial.expected!r:.300}")
        return "right"
