"""A connection between the launchers of two hosts, which carries one JSON object a line."""

import json
import socket
from typing import Any

from tgi_launcher.supervisor import Supervisor

_LONGEST_LINE = 2**16
_LONGEST_TEXT = 4000


class Link:
    """Never blocks or raises: an error, a line that is no message, or a long silence closes it."""

    def __init__(self, connection: socket.socket, supervisor: Supervisor) -> None:
        self.is_open = True
        self.opened_at = self._heard_at = self._beat_at = supervisor.clock.now
        self._connection = connection
        self._supervisor = supervisor
        self._clock = supervisor.clock
        self._unfinished_line = b""
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        supervisor.wake_on(connection)

    def send(self, kind: str, text: str = "", **fields: object) -> None:
        line = json.dumps({"kind": kind, "text": text[:_LONGEST_TEXT], **fields}) + "\n"
        try:
            self._connection.sendall(line.encode())
        except BlockingIOError:
            self.close()
        except OSError:
            pass  # `receive` finds out, after it has read what the other end sent last

    def send_heartbeat(self, **fields: object) -> None:
        """At most once in each of the clock's intervals."""
        if self._clock.now - self._beat_at >= self._clock.interval:
            self._beat_at = self._clock.now
            self.send("beat", "", **fields)

    def receive(self) -> list[dict[str, Any]]:
        """Each message has a `kind` and a `text`."""
        try:
            data = self._connection.recv(_LONGEST_LINE)
        except BlockingIOError:
            if self._clock.has_expired(self._heard_at):
                self.close()
            return []
        except OSError:
            data = b""
        self._heard_at = self._clock.now
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        messages = list(filter(None, map(_parse, lines)))
        if not data or len(messages) < len(lines) or len(self._unfinished_line) > _LONGEST_LINE:
            self.close()
        return messages

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._supervisor.close(self._connection)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        message = json.loads(line)
        return message if isinstance(message["kind"], str) and isinstance(message["text"], str) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
