"""The launcher's event loop, on one thread: it reads the children's pipes, notes signals, and stops children."""

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence

from tgi_backends.common.cgroups import oom_kills
from tgi_launcher.children import Child, explain_end
from tgi_launcher.errors import Fault, Interrupted, LaunchError
from tgi_launcher.stalls import Clock

_SAME_SIGNAL_SECONDS = 0.25  # tools such as `timeout` send one signal twice, to the process and to its group
_KILL_TIMEOUT = 30  # a process inside a driver or a lost mount may not die at all


class Supervisor:
    """A context that stops whatever is still running when it is left."""

    def __init__(self, clock: Clock, note_groups: Callable[[list[int]], None] = lambda _: None) -> None:
        """`note_groups` is told the children's process groups whenever they change."""
        self.clock = clock
        self.signalled_twice = False
        self._note_groups = note_groups
        self._signalled_at: float | None = None
        self._children: list[Child] = []
        self._oom_kills_read_at = 0.0
        self._selector = selectors.DefaultSelector()
        self._unfinished_lines: dict[int, bytes] = {}  # by pipe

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
        """Have `poll` return when it can be read."""
        self._selector.register(connection, selectors.EVENT_READ)

    def close(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        connection.close()

    def watch(self, child: Child) -> Child:
        self._keep([*self._children, child])
        for pipe, take_line in child.pipes.items():
            self._selector.register(pipe, selectors.EVENT_READ, take_line)
        return child

    def run(self, child: Child) -> Child:
        """Watch a child until it ends. Raises a LaunchError if it has failed."""
        self.watch(child)
        while child.running:
            if self.signalled:
                raise Interrupted
            self.poll(self.clock.interval)
        self._drain()
        self.kill([child])
        if child.process.returncode:
            raise LaunchError(child.status.get("error") or str(explain_end([child])))
        return child

    def failure(self, group: Sequence[Child]) -> Fault:
        """Why one of `group` has ended."""
        self._drain()
        return explain_end(group)

    def stop(self, children: Iterable[Child], timeout: float) -> None:
        """SIGTERM, then SIGKILL after `timeout` seconds or at a second signal."""
        children = list(children)
        deadline = time.monotonic() + timeout
        for child in children:
            child.is_being_stopped = True
            child.process.terminate()
        sockets = [key.fileobj for key in self._selector.get_map().values() if _is_socket(key)]
        for connection in sockets:
            self._selector.unregister(connection)  # nobody reads them meanwhile, so `poll` would never wait
        while any(child.running for child in children) and not self.signalled_twice and time.monotonic() < deadline:
            self.poll(deadline - time.monotonic())
        for connection in sockets:
            self._selector.register(connection, selectors.EVENT_READ)
        self.kill(children)

    def kill(self, children: Iterable[Child]) -> None:
        """End them and whatever they have started, and forget them."""
        children = [child for child in children if child in self._children]
        for child in children:
            child.is_being_stopped = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.process.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_KILL_TIMEOUT)
        self._keep([child for child in self._children if child not in children])
        self._drain()

    def poll(self, timeout: float | None) -> bool:
        """Wait for a child's output or end, a signal or a socket, and handle the output. False if nothing came."""
        events = self._selector.select(timeout)
        self._reap_orphans()
        self._note_oom_kills()
        for key, _ in events:
            if key.data:
                self._read_lines(key.fd, key.data)
            elif not _is_socket(key):
                os.read(key.fd, 2**16)  # the pipe that signals wake us through
        return bool(events)

    def _read_lines(self, pipe: int, take_line: Callable[[str], None]) -> None:
        data = os.read(pipe, 2**16)
        *lines, unfinished = (self._unfinished_lines.pop(pipe, b"") + (data or b"\n")).split(b"\n")
        if data:
            self._unfinished_lines[pipe] = unfinished
        else:
            self._selector.unregister(pipe)
            os.close(pipe)
        for line in filter(bytes.strip, lines):
            take_line(line.decode(errors="replace"))

    def _drain(self) -> None:
        for _ in range(64):  # bounded, since children that still run may keep writing
            if not self.poll(0):
                return

    def _keep(self, children: list[Child]) -> None:
        self._children = children
        self._note_groups([child.process.pid for child in children])

    def _note_signal(self, *_: object) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        self.signalled_twice = time.monotonic() - self._signalled_at > _SAME_SIGNAL_SECONDS

    def _note_oom_kills(self) -> None:
        if time.monotonic() >= self._oom_kills_read_at + self.clock.interval:  # not for every line of log
            self._oom_kills_read_at, count = time.monotonic(), oom_kills()
            for child in self._children:
                child.note_oom_kills(count)

    def _reap_orphans(self) -> None:
        """As a container's first process, the launcher inherits every orphan, which stays a zombie until waited for."""
        own = {child.process.pid: child.process for child in self._children if child.process.returncode is None}
        with contextlib.suppress(ChildProcessError):
            while os.getpid() == 1 and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if ended.si_pid in own:
                    own.pop(ended.si_pid).wait()  # through Popen, which keeps its status
                else:
                    os.waitpid(ended.si_pid, 0)


def _is_socket(key: selectors.SelectorKey) -> bool:
    return isinstance(key.fileobj, socket.socket)
