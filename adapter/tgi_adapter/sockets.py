"""A rank's socket file, which TGI's launcher takes as the sign that it is ready."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tgi_backends.common.errors import LoadError

_REMEDY = "choose another --shard-uds-path (--uds-path, without a launcher)"


@contextmanager
def owner_only() -> Iterator[None]:
    """The protocol has no authentication, so sockets made inside are closed to other users from the start."""
    previous = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(previous)


def claim(path: Path) -> None:
    """Check and clear a socket's path before the model's long load. gRPC would silently replace a live socket."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with socket.socket(socket.AF_UNIX) as client:
            in_use = client.connect_ex(str(path)) == 0
        if in_use:
            raise LoadError(f"Another server is listening on {path}: stop it, or {_REMEDY}.")
        if path.exists() and not path.is_socket():
            raise LoadError(f"{path} exists and is not a socket: {_REMEDY}.")
        if not os.access(path.parent, os.W_OK):
            raise LoadError(f"{path.parent} is not writable: {_REMEDY}.")
        path.unlink(missing_ok=True)
    except OSError as error:
        raise LoadError(f"Cannot make the socket {path} ({error}): {_REMEDY}.") from None


def placeholder(path: Path) -> socket.socket:
    """A socket that is never answered, for a rank other than 0."""
    listener = socket.socket(socket.AF_UNIX)
    with owner_only():
        listener.bind(str(path))
    listener.listen()
    return listener
