"""Ports and socket paths, checked before anything slow is started."""

import errno
import os
import secrets
import socket
import tempfile
from pathlib import Path

from tgi_launcher.errors import LaunchError
from tgi_launcher.flags import Flags

_TGI_PREFIX = "/tmp/text-generation-server"
_LONGEST_SOCKET_PATH = 103  # `sun_path` on macOS; Linux allows 107


def check_port(address: str, port: int, flag: str) -> int:
    """Return the port, which for 0 is a free one."""
    address_flag = "--hostname" if flag == "--port" else "--master-addr"
    try:
        family, _, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
            return probe.getsockname()[1]
    except UnicodeError:
        raise LaunchError(f"{address} is not a host's name: choose another {address_flag}.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"Port {port} is already in use: stop what holds it, or choose another {flag}.") from None
        if error.errno == errno.EACCES:
            raise LaunchError(f"This user may not open port {port}: choose a {flag} above 1023.") from None
        raise LaunchError(f"Cannot listen on {address} ({error.strerror}): choose another {address_flag}.") from None


def socket_prefix(flags: Flags) -> Path:
    """Private unless given, so that launchers can share a host. A router started by others looks in TGI's place."""
    try:
        folder = tempfile.gettempdir()  # the shards need it too, wherever their sockets are
    except FileNotFoundError:
        raise LaunchError("No temporary folder is writable: mount one on /tmp, or name one in TMPDIR.") from None
    if not flags.shard_uds_path and flags.router != "none":
        name = f"text-generation-server-{secrets.token_hex(4)}"
        prefix = Path(folder, name)
        return prefix if len(bytes(prefix)) + 4 <= _LONGEST_SOCKET_PATH else Path("/tmp", name)
    prefix = Path(flags.shard_uds_path or _TGI_PREFIX).absolute()
    for path in socket_paths(prefix, flags):
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            raise LaunchError(f"{path} is too long for a socket: choose a shorter --shard-uds-path.")
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(str(path)) == 0:
                raise LaunchError(f"Another server is listening on {path}: choose another --shard-uds-path.")
    return prefix


def socket_paths(prefix: Path, flags: Flags) -> list[Path]:
    return [Path(f"{prefix}-{rank}") for rank in range(flags.num_shard or 1)]


def remove_dead_sockets(paths: list[Path]) -> None:
    """For shards that were killed before they could remove their own."""
    for path in paths:
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(str(path)) == errno.ECONNREFUSED and path.is_socket():
                path.unlink(missing_ok=True)
