"""Runs checks as processes with time limits, so that one which fails or hangs costs the others nothing."""

import math
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

ALONE = math.inf  # as a check's memory: nothing else runs beside it
PASSED, SKIPPED, FAILED, TIMED_OUT, NOT_RUN = "passed", "skipped", "FAILED", "TIMED OUT", "NOT RUN"
SKIPPED_CODE = 5  # pytest's, when it has run no test
_GRACE = 2  # seconds
_POLL = 0.05


class Check(NamedTuple):
    name: str
    command: list
    limit: float  # seconds
    gigabytes: float = 0  # of the GPU's memory, at most
    environment: dict | None = None
    skip: str = ""  # why it cannot run here


class Result(NamedTuple):
    check: Check
    outcome: str
    seconds: float
    output: str


class _Running:
    def __init__(self, check, deadline):
        self.check, self._started = check, time.monotonic()
        self._end = min(self._started + check.limit, deadline)
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            check.command,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"} | (check.environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def poll(self):
        """The result, once the check has ended or been stopped."""
        code, now = self._process.poll(), time.monotonic()
        if code is None and now < self._end:
            return None
        if code is None:
            # On this signal Python prints where each thread is stuck.
            resource.prlimit(self._process.pid, resource.RLIMIT_CORE, (0, 0))
            self._process.send_signal(signal.SIGABRT)
            with suppress(subprocess.TimeoutExpired):  # a process inside the GPU's driver may not end at all
                self._process.wait(_GRACE)
        self.kill()
        with self._log:
            self._log.seek(0)
            output = self._log.read()
        outcome = {0: PASSED, SKIPPED_CODE: SKIPPED, None: TIMED_OUT}.get(code, FAILED)
        if outcome == FAILED and code < 0:
            output += f"\nEnded by a signal: {signal.strsignal(-code)}"
        return Result(self.check, outcome, now - self._started, output)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def supervise(checks, seconds, processes, gigabytes=math.inf):
    """Start `checks` in order, as cores and memory allow, and yield each one's result as soon as there is one."""
    deadline, waiting, running = time.monotonic() + seconds, deque(checks), []

    def fits(check):
        needed = check.gigabytes + sum(one.check.gigabytes for one in running)
        return not running or (len(running) < processes and needed < gigabytes)

    try:
        while waiting or running:
            while waiting and fits(waiting[0]):
                check = waiting.popleft()
                if check.skip:
                    yield Result(check, SKIPPED, 0, check.skip)
                elif time.monotonic() >= deadline:
                    yield Result(check, NOT_RUN, 0, "No time was left. Run it by itself, with --only.")
                else:
                    running.append(_Running(check, deadline))
            time.sleep(_POLL)
            for one in running[:]:
                if result := one.poll():
                    running.remove(one)
                    yield result
    finally:
        for one in running:
            one.kill()
