"""A process that outlives a killed launcher by a moment, to end its children and remove its files.

It reads the children's process groups from a pipe, and acts when the pipe closes. It is run as a script, and imports
nothing of ours.
"""

import contextlib
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

_CLOSE_TIMEOUT = 10  # seconds for killed ranks to close their sockets


class Reaper:
    """A context. However the launcher ends, `folder` is removed, as are those `sockets` that nobody listens on."""

    def __init__(self, folder: Path, sockets: Iterable[Path]) -> None:
        command = [sys.executable, "-I", "-S", __file__, str(folder), *map(str, sockets)]
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._folder = folder

    def __enter__(self) -> "Reaper":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)  # in case the reaper was killed

    def note_groups(self, process_groups: Iterable[int]) -> None:
        """Replace the list of groups that the reaper is to kill."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(f"{' '.join(map(str, process_groups))}\n".encode())


def _clean_up(folder: str, *sockets: str) -> None:
    groups: list[str] = []
    for line in sys.stdin:
        groups = line.split()
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(int(group), signal.SIGKILL)
    deadline = time.monotonic() + (_CLOSE_TIMEOUT if groups else 0)
    for path in map(Path, sockets):
        while (status := _try_connect(path)) in (0, errno.EAGAIN) and time.monotonic() < deadline:
            time.sleep(0.05)
        if status == errno.ECONNREFUSED and path.is_socket():
            with contextlib.suppress(OSError):
                path.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _try_connect(path: Path) -> int:
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        return client.connect_ex(str(path))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a service manager signals every process
        signal.signal(number, signal.SIG_IGN)
    _clean_up(*sys.argv[1:])
