"""Standard streams that may be closed, or lose their reader, without harm to the program."""

import errno
import io
import os
import sys
from typing import Any

_NOBODY_READS = (errno.EPIPE, errno.ECONNRESET, errno.EBADF, errno.EIO)  # the last is a terminal that has closed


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
    # Or the next socket would take a closed stream's number, and receive what native code prints.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Output(descriptor, "w", closefd=False)), errors="backslashreplace", line_buffering=True
        )
        for descriptor in (1, 2)
    )
