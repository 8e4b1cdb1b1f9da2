"""Child processes: started so that none outlives the launcher, watched, relayed and stopped, all on one thread."""

import contextlib
import ctypes
import os
import selectors
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger

from tgi_launcher.errors import Interrupted, LaunchError
from tgi_launcher.logs import parse_record

_PR_SET_PDEATHSIG = 1
_REPEAT_WINDOW = 0.25


@dataclass(eq=False)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    facts: dict[str, Any] = field(default_factory=dict)  # what its log records carried beside their text
    plain: deque[str] = field(default_factory=lambda: deque(maxlen=1000))  # its lines that were not records
    error: str | None = None
    ready: bool = False
    unfinished_line: bytes = b""

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def signal(self, number: int) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)


class Supervisor:
    """A context that stops whatever is still running when it is left."""

    def __init__(self) -> None:
        self.serving = False
        self._quiet = False
        self._signalled_at: float | None = None
        self._hurry = False
        self._error_shown = False
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()

    def __enter__(self) -> "Supervisor":
        readable, writable = os.pipe()
        os.set_blocking(writable, False)
        self._selector.register(readable, selectors.EVENT_READ)
        signal.set_wakeup_fd(writable)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._note_signal)
        signal.signal(signal.SIGINT, self._note_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal.SIGHUP, self._note_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(self._children, timeout=10)

    def start(self, name: str, command: Sequence[str], environ: Mapping[str, str], cwd: Path | None = None) -> Child:
        try:
            process = subprocess.Popen(
                command,
                env=environ,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,  # Ctrl-C reaches only the launcher, which stops the others in order
                preexec_fn=_follow_parent(),
            )
        except OSError as error:
            raise LaunchError(f"Cannot run {command[0]}: {error.strerror}.") from None
        assert process.stdout
        child = Child(name, process)
        self._children.append(child)
        self._selector.register(process.stdout, selectors.EVENT_READ, child)
        return child

    def run(self, name: str, command: Sequence[str], environ: Mapping[str, str]) -> Child:
        """Start a child and wait for its end, whatever its status."""
        child = self.start(name, command, environ)
        self.wait(lambda: not child.running)
        self._drain()
        return child

    def wait(self, done: Callable[[], bool], needed: Iterable[Child] = ()) -> None:
        """Relay logs until `done`. A signal, or the end of a `needed` child, raises."""
        needed = list(needed)
        while True:
            if self._signalled_at is not None:
                raise Interrupted
            if ended := [child for child in needed if not child.running]:
                # When one rank is killed, the others leave by themselves.
                raise self.failure(min(ended, key=lambda child: (child.process.returncode >= 0, not child.error)))
            if done():
                return
            self._relay(None)

    def failure(self, child: Child) -> LaunchError:
        """Why `child` ended, unless that has been said."""
        self._drain()
        status = child.process.returncode
        # Native code, such as NCCL, says why it aborts outside the log.
        output = "" if child.error else "".join(f"\n{line}" for line in list(child.plain)[-30:])
        if status == -signal.SIGKILL:
            output = " If you did not send it, memory ran out: lower --max-batch-total-tokens."
        if status < 0:
            name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
            return LaunchError(f"The {child.name} process was killed by {name}.{output}")
        if self._error_shown and not self.serving:
            return LaunchError()
        return LaunchError(f"The {child.name} process exited with status {status}.{output}")

    def stop(self, children: Iterable[Child], timeout: float, quiet: bool = True) -> None:
        """SIGTERM, then SIGKILL after `timeout` seconds or at a second signal. `quiet` hides the errors it causes."""
        self._quiet = quiet
        children = list(children)
        deadline = time.monotonic() + timeout
        for child in children:
            child.signal(signal.SIGTERM)
        while any(child.running for child in children) and not self._hurry and time.monotonic() < deadline:
            self._relay(deadline - time.monotonic())
        for child in children:
            child.signal(signal.SIGKILL)
            child.process.wait()
        self._drain()

    def _note_signal(self, *_: object) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        # Tools such as `timeout` send one signal twice, to the process and to its group.
        self._hurry = time.monotonic() - self._signalled_at > _REPEAT_WINDOW

    def _drain(self) -> None:
        for _ in range(64):  # bounded, since children that still run may keep writing
            if not self._relay(0):
                return

    def _relay(self, timeout: float | None) -> bool:
        """Wait for output, a signal or a child's end. False if there was none."""
        events = self._selector.select(timeout)
        for key, _ in events:
            data = os.read(key.fd, 2**16)
            if child := key.data:
                if not data:
                    self._selector.unregister(key.fd)
                *lines, child.unfinished_line = (child.unfinished_line + (data or b"\n")).split(b"\n")
                for line in filter(bytes.strip, lines):
                    self._show(child, line.decode(errors="replace"))
        return bool(events)

    def _show(self, child: Child, line: str) -> None:
        log = logger.bind(source=child.name)
        record = parse_record(line)
        if record is None:
            child.plain.append(line)
            log.log("ERROR" if "panicked at" in line else "DEBUG", "{}", line)
            return
        child.facts |= record.extra
        child.ready |= bool(record.extra.get("ready")) or record.text.startswith("Connected")
        level = record.level
        if level == "ERROR":
            # Every rank meets the same bad input, and each sees the others leave: one message is enough.
            if self._quiet or (self._error_shown and not self.serving):
                level = "DEBUG"
            if record.ours:  # TGI's router logs errors that it survives, which must not hide the one that ends it
                child.error, self._error_shown = record.text, True
        log.log(level, "{}", record.text)


def _follow_parent() -> Callable[[], None] | None:
    """What a child runs first, so that the kernel signals it when the launcher dies, even by SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def follow() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != parent:
            os._exit(1)

    return follow
