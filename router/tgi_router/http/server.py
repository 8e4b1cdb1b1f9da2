"""The listening socket, and uvicorn on it."""

import contextlib
import ipaddress
import resource
import signal
import socket
from functools import partial

import uvicorn
from loguru import logger
from starlette.types import ASGIApp

from tgi_backends.common.channel import tell_launcher
from tgi_backends.options.schema import Options
from tgi_router.http.connections import ConnectionLimit, LimitedConnection
from tgi_router.settings import IDLE_CONNECTION_SECONDS, SPARE_CONNECTIONS, StartError

_BACKLOG = 2048


async def serve_http(app: ASGIApp, listener: socket.socket, settings: Options) -> None:
    """Serve until SIGTERM or SIGINT, and then let the open requests finish."""
    limit = ConnectionLimit(_allow_connections(settings.max_concurrent_requests + SPARE_CONNECTIONS))
    config = uvicorn.Config(
        app,
        http=partial(LimitedConnection, limit),  # type: ignore[arg-type]
        ws="none",
        workers=1,  # or uvicorn would read WEB_CONCURRENCY, which is meant for another service
        lifespan="off",
        log_config=None,
        log_level="error",  # or any client could fill the log with warnings about bytes that are not HTTP
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn handles these while it serves, and raises them again at its end, where they must not kill the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(settings, error) from None
    host, port = listener.getsockname()[:2]
    logger.info("Connected: serving on http://{}:{}", f"[{host}]" if ":" in host else host, port)
    tell_launcher(ready=True)
    await server.serve([listener])


def bind(settings: Options) -> socket.socket:
    """Takes the port at once, so that a clash shows before the model loads. Clients are refused until `serve_http`."""
    host = settings.hostname.strip().strip("[]")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host)
    except ValueError:  # Docker puts the container's name in HOSTNAME
        logger.warning("--hostname {} is not an IP address: listening on 0.0.0.0", host)
        address = ipaddress.ip_address("0.0.0.0")
    try:
        listener = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((str(address), settings.port))
    except (OSError, OverflowError) as error:
        raise _cannot_listen(settings, error) from None
    return listener


def _cannot_listen(settings: Options, error: Exception) -> StartError:
    return StartError(
        f"Cannot listen on {settings.hostname} port {settings.port} ({error}): choose another --port or --hostname."
    )


def _allow_connections(connections: int) -> int:
    """Raise the limit on open files to twice `connections`. Returns as many of those as it then allows."""
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * connections if most == resource.RLIM_INFINITY else min(2 * connections, most)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, wanted), most))
    return min(connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
