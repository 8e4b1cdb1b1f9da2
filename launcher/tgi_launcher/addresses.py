"""Ports and socket paths, checked before anything slow is started."""

import errno
import os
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
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"Port {port} is already in use: stop what holds it, or choose another {flag}.") from None
        if error.errno == errno.EACCES:
            raise LaunchError(f"This user may not open port {port}: choose a {flag} above 1023.") from None
        raise LaunchError(f"Cannot listen on {address} ({error.strerror}): choose another {address_flag}.") from None


def meeting_port(flags: Flags) -> int | None:
    """For ranks that start now, which leaves others the least time to take it. Nodes' launchers use --master-port."""
    if flags.num_shard == 1:
        return None
    return flags.master_port if flags.master_port and flags.nnodes == 1 else check_port(flags.master_addr, 0, "")


def private_folder() -> Path:
    """No other user can put a socket there while ours are being replaced."""
    try:
        parent = tempfile.gettempdir()  # the shards need it too, wherever their sockets are
    except FileNotFoundError:
        raise LaunchError("No temporary folder is writable: mount one on /tmp, or name one in TMPDIR.") from None
    fits = len(os.fsencode(f"{parent}/lightshard-12345678/shard-1023")) <= _LONGEST_SOCKET_PATH
    return Path(tempfile.mkdtemp(prefix="lightshard-", dir=parent if fits else "/tmp"))


def given_prefix(flags: Flags) -> Path | None:
    """None if the sockets can be private. A router that others start looks in TGI's place."""
    if not flags.shard_uds_path and (flags.router != "none" or flags.node_rank):
        return None
    prefix = Path(flags.shard_uds_path or _TGI_PREFIX).absolute()
    for path in socket_paths(prefix, flags):
        if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
            raise LaunchError(f"{path} is too long for a socket: choose a shorter --shard-uds-path.")
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(str(path)) == 0:
                raise LaunchError(f"Another server is listening on {path}: choose another --shard-uds-path.")
    return prefix


def local_ranks(flags: Flags) -> range:
    count = (flags.num_shard or 1) // flags.nnodes
    return range(flags.node_rank * count, (flags.node_rank + 1) * count)


def socket_paths(prefix: Path, flags: Flags) -> list[Path]:
    return [Path(f"{prefix}-{rank}") for rank in local_ranks(flags)]
