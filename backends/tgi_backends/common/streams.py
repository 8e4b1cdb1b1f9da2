"""Standard streams that may be closed, or lose or outrun their reader, without harm to the program."""

import contextlib
import errno
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

_NOBODY_READS = (errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EIO)  # EIO is from a terminal that has closed
_BACKLOG_LINES = 10_000
_EXIT_SECONDS = 5  # for the reader to take the last lines


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _NOBODY_READS:
                raise
            return len(data)


def guard_streams() -> None:
    """Drop output that nobody reads. Call it before any file is opened."""
    # Point closed streams at /dev/null. Otherwise the next socket would get descriptor 1 or 2, and with it C's output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Output(descriptor, "w", closefd=False)), errors="backslashreplace", line_buffering=True
        )
        for descriptor in (1, 2)
    )


class LogSink:
    """A sink for loguru that writes to stdout on a thread of its own, so that a slow reader holds up nobody.

    When too many lines wait, the oldest are dropped, since the last ones say why a program ended.
    """

    def __init__(self, render: Callable[[Any], bytes], render_warning: Callable[[str], bytes]) -> None:
        """`render` makes a line from a loguru message, and `render_warning` from the sink's own warning."""
        self._render = render
        self._render_warning = render_warning
        self._lines: deque[bytes] = deque(maxlen=_BACKLOG_LINES)
        self._dropped = 0
        self._stopping = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._thread.start()

    def write(self, message: Any) -> None:
        line = self._render(message)
        with self._changed:
            self._dropped += len(self._lines) == _BACKLOG_LINES
            self._lines.append(line)
            self._changed.notify()

    def stop(self) -> None:
        """Loguru calls this when the sink is removed, and at exit."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join(_EXIT_SECONDS)

    def _write_lines(self) -> None:
        while lines := self._take():
            data = memoryview(b"\n".join(lines) + b"\n")
            with contextlib.suppress(OSError):  # whoever read the log has gone; the server goes on
                while data:
                    data = data[os.write(1, data) :]

    def _take(self) -> list[bytes]:
        with self._changed:
            self._changed.wait_for(lambda: self._lines or self._stopping)
            lines, dropped, self._dropped = list(self._lines), self._dropped, 0
            self._lines.clear()
        if dropped:
            lines.insert(0, self._render_warning(f"Dropped {dropped} log lines, since stdout was not read in time."))
        return lines
