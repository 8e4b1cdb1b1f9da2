"""Ports and socket paths, checked before anything slow is started."""

import errno
import os
import socket
import tempfile
from pathlib import Path

from tgi_backends.options.schema import Options
from tgi_launcher.errors import LaunchError

_TGI_PREFIX = "/tmp/text-generation-server"
_LONGEST_SOCKET_PATH = 103  # `sun_path` on macOS; Linux allows 107


def check_port(address: str, port: int, flag: str) -> int:
    """Return `port` if it can be listened on, or a free port for 0. `flag` is the one that errors name."""
    address_flag = "--hostname" if flag == "--port" else "--master-addr"
    try:
        family, _, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
            return probe.getsockname()[1]
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"Port {port} is already in use: stop what holds it, or choose another {flag}.") from None
        if error.errno == errno.EACCES:
            raise LaunchError(f"This user may not open port {port}: choose a {flag} above 1023.") from None
        raise LaunchError(f"Cannot listen on {address} ({error.strerror}): choose another {address_flag}.") from None


def rendezvous_port(options: Options) -> int | None:
    """The port on which the ranks find each other. Call it just before they start, or another program may take it.

    With several nodes it is always a free one, since node 0's launcher listens on --master-port.
    """
    if options.num_shard == 1:
        return None
    return (
        options.master_port if options.master_port and options.nnodes == 1 else check_port(options.master_addr, 0, "")
    )


def private_folder() -> Path:
    """For the shards' sockets. It is closed to other users, who could put their own there during a restart."""
    try:
        parent = tempfile.gettempdir()  # the shards need it too, wherever their sockets are
    except FileNotFoundError:
        raise LaunchError("No temporary folder is writable: mount one on /tmp, or name one in TMPDIR.") from None
    fits = len(os.fsencode(f"{parent}/lightshard-12345678/shard-1023")) <= _LONGEST_SOCKET_PATH
    return Path(tempfile.mkdtemp(prefix="lightshard-", dir=parent if fits else "/tmp"))


def public_prefix(options: Options) -> Path | None:
    """Where the sockets go if the user says, or if the user's own router must find them. Otherwise None."""
    if not options.shard_uds_path and (options.router != "none" or options.node_rank):
        return None
    prefix = Path(options.shard_uds_path or _TGI_PREFIX).absolute()
    for path in socket_paths(prefix, options):
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            raise LaunchError(f"{path} is too long for a socket: choose a shorter --shard-uds-path.")
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(str(path)) == 0:
                raise LaunchError(f"Another server is listening on {path}: choose another --shard-uds-path.")
    return prefix


def local_ranks(options: Options) -> range:
    count = (options.num_shard or 1) // options.nnodes
    return range(options.node_rank * count, (options.node_rank + 1) * count)


def socket_paths(prefix: Path, options: Options) -> list[Path]:
    return [Path(f"{prefix}-{rank}") for rank in local_ranks(options)]
