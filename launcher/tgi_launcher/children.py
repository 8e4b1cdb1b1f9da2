"""Child processes: started so that none outlives the launcher, watched, relayed and stopped, all on one thread."""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger

from tgi_backends.common.cgroups import oom_kills
from tgi_launcher.errors import Fault, Interrupted, LaunchError
from tgi_launcher.logs import parse_record

_PR_SET_PDEATHSIG = 1
_REPEAT_WINDOW = 0.25
_KILL_TIMEOUT = 30  # a process inside a driver or a lost mount may not die at all
_MEMORY_REMEDY = "Give the container or host more, or lower --max-batch-total-tokens."


@dataclass(eq=False)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    facts: dict[str, Any] = field(default_factory=dict)  # what its log records carried beside their text
    plain: deque[str] = field(default_factory=lambda: deque(maxlen=1000))  # its lines that were not records
    error: str | None = None
    ready: bool = False
    quiet: bool = False  # it is being stopped, so its errors mean nothing
    unfinished_line: bytes = b""
    oom_kills_before: int | None = field(default_factory=oom_kills)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def signal(self, number: int) -> None:
        self.process.send_signal(number)


class Supervisor:
    """A context that stops whatever is still running when it is left."""

    def __init__(self, note_groups: Callable[[list[int]], None] = lambda _: None) -> None:
        """`note_groups` is told the children's process groups whenever they change."""
        self.serving = False
        self.error_shown = False  # until the server is up, one is enough
        self.hurry = False  # a second signal has come
        self._note_groups = note_groups
        self._signalled_at: float | None = None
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

    @property
    def signalled(self) -> bool:
        return self._signalled_at is not None

    def wake_on(self, connection: socket.socket) -> None:
        """Have `relay` return when it can be read."""
        self._selector.register(connection, selectors.EVENT_READ)

    def close(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        connection.close()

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
        self._keep([*self._children, child])
        self._selector.register(process.stdout, selectors.EVENT_READ, child)
        return child

    def run(self, name: str, command: Sequence[str], environ: Mapping[str, str]) -> Child:
        """Start a child and wait for its end, whatever its status."""
        child = self.start(name, command, environ)
        while child.running:
            if self.signalled:
                raise Interrupted
            self.relay(None)
        self._drain()
        self.kill([child])
        return child

    def failure(self, child: Child) -> Fault:
        """Why `child` ended, unless that has been said."""
        self._drain()
        status = child.process.returncode
        # Native code, such as NCCL, says why it aborts outside the log.
        output = "" if child.error else "".join(f"\n{line}" for line in list(child.plain)[-30:])
        if status == -signal.SIGKILL:
            if oom_kills() != child.oom_kills_before:
                return Fault(f"The {child.name} process was killed because memory ran out. {_MEMORY_REMEDY}")
            is_unknown = child.oom_kills_before is None
            output = f" If you did not send it, memory ran out. {_MEMORY_REMEDY}" if is_unknown else ""
        if status < 0:
            name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
            return Fault(f"The {child.name} process was killed by {name}.{output}")
        if status and self.error_shown and not self.serving:
            return Fault(is_refusal=True, cause=child.error or "")
        return Fault(f"The {child.name} process exited with status {status}.{output}", is_refusal=status > 0)

    def stop(self, children: Iterable[Child], timeout: float) -> None:
        """SIGTERM, then SIGKILL after `timeout` seconds or at a second signal."""
        children = list(children)
        deadline = time.monotonic() + timeout
        for child in children:
            child.quiet = True
            child.signal(signal.SIGTERM)
        sockets = [key.fileobj for key in self._selector.get_map().values() if _is_socket(key)]
        for connection in sockets:
            self._selector.unregister(connection)  # nobody reads them meanwhile
        while any(child.running for child in children) and not self.hurry and time.monotonic() < deadline:
            self.relay(deadline - time.monotonic())
        for connection in sockets:
            self._selector.register(connection, selectors.EVENT_READ)
        self.kill(children)

    def kill(self, children: Iterable[Child]) -> None:
        """End them and whatever they have started, and forget them."""
        children = [child for child in children if child in self._children]
        for child in children:
            child.quiet = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_KILL_TIMEOUT)
        self._keep([child for child in self._children if child not in children])
        self._drain()

    def _keep(self, children: list[Child]) -> None:
        self._children = children
        self._note_groups([child.process.pid for child in children])

    def _note_signal(self, *_: object) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        # Tools such as `timeout` send one signal twice, to the process and to its group.
        self.hurry = time.monotonic() - self._signalled_at > _REPEAT_WINDOW

    def _drain(self) -> None:
        for _ in range(64):  # bounded, since children that still run may keep writing
            if not self.relay(0):
                return

    def relay(self, timeout: float | None) -> bool:
        """Wait for output, a signal or a child's end. False if there was none."""
        events = self._selector.select(timeout)
        self._reap_orphans()
        for key, _ in events:
            if _is_socket(key):
                continue
            data = os.read(key.fd, 2**16)
            if child := key.data:
                if not data:
                    self._selector.unregister(key.fd)
                    child.process.stdout.close()
                *lines, child.unfinished_line = (child.unfinished_line + (data or b"\n")).split(b"\n")
                for line in filter(bytes.strip, lines):
                    self._show(child, line.decode(errors="replace"))
        return bool(events)

    def _reap_orphans(self) -> None:
        """As a container's first process, the launcher inherits every orphan, which stays a zombie until waited for."""
        own = {child.process.pid: child.process for child in self._children if child.process.returncode is None}
        with contextlib.suppress(ChildProcessError):
            while os.getpid() == 1 and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if ended.si_pid in own:
                    own.pop(ended.si_pid).wait()  # which keeps its status
                else:
                    os.waitpid(ended.si_pid, 0)

    def _show(self, child: Child, line: str) -> None:
        log = logger.bind(source=child.name)
        record = parse_record(line)
        if record is None:
            child.plain.append(line)
            log.log("ERROR" if "panicked at" in line else "DEBUG", "{}", line)
            return
        child.facts |= record.extra
        child.ready |= bool(record.extra.get("ready")) or record.text.startswith("Connected")
        if not (level := record.level):
            return
        if level == "ERROR":
            # Every rank meets the same bad input, and each sees the others leave: one message is enough.
            if child.quiet or (self.error_shown and not self.serving):
                level = "DEBUG"
            if record.ours:  # TGI's router logs errors that it survives, which must not hide the one that ends it
                child.error, self.error_shown = record.text, True
        log.bind(fields=record.fields).log(level, "{}", record.text)


def _is_socket(key: selectors.SelectorKey) -> bool:
    return isinstance(key.fileobj, socket.socket)


def _follow_parent() -> Callable[[], None] | None:
    """What a child runs first, so that the kernel kills it when the launcher dies, even if the reaper has too."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def follow() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return follow
