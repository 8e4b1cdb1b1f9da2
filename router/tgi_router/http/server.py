"""The router's life: bind, load the tokenizer, wait for the shard, serve, drain."""

import asyncio
import contextlib
import gc
import ipaddress
import os
import resource
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn
from loguru import logger

from tgi_backends.common.channel import tell_launcher
from tgi_backends.hub import identity
from tgi_backends.options.schema import Options
from tgi_backends.text.chat import load_chat
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_router.app import create_app
from tgi_router.backend.shard import Stub, open_channel, warm_up
from tgi_router.http.connections import LimitedConnection, Room
from tgi_router.service import Service
from tgi_router.settings import IDLE_CONNECTION_SECONDS, SPARE_CONNECTIONS, StartError
from tgi_router.telemetry.tracing import Tracing

_BACKLOG = 2048


class _Server(uvicorn.Server):
    """Sleeps until a signal, where uvicorn's own loop wakes ten times a second."""

    def __init__(self, config: uvicorn.Config, address: str) -> None:
        super().__init__(config)
        self._address = address
        self._loop = asyncio.get_running_loop()
        self._signalled = asyncio.Event()

    async def main_loop(self) -> None:
        logger.info("Connected: serving on {}", self._address)
        tell_launcher(ready=True)
        await self._signalled.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._signalled.set)


async def serve(settings: Options) -> None:
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(settings))
        tracing = Tracing(settings.otlp_endpoint, settings.otlp_service_name) if settings.otlp_endpoint else None
        if tracing:
            stack.callback(tracing.close)
        path = Path(settings.tokenizer_name)
        config_path = Path(settings.tokenizer_config_path) if settings.tokenizer_config_path else None
        tokenizer = load_tokenizer(path, config_path=config_path)
        chat = load_chat(path, tokenizer, config_path=config_path, parse_control_tokens=settings.parse_control_tokens)
        identity.require_unchanged(identity.from_environment(os.environ))
        channel = await stack.enter_async_context(open_channel(settings))
        service = Service(settings, await warm_up(Stub(channel), settings), channel, tokenizer, chat, tracing)
        # The launcher's word that it restarts the shards no more.
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, service.outages.give_up)
        room = Room(_allow_connections(settings.max_concurrent_requests + SPARE_CONNECTIONS))
        _tune_process()
        config = uvicorn.Config(
            create_app(service),
            http=partial(LimitedConnection, room),  # type: ignore[arg-type]
            ws="none",
            workers=1,  # or uvicorn would read WEB_CONCURRENCY, which is meant for another service
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        try:
            listener.listen(_BACKLOG)
        except OSError as error:
            raise _cannot_listen(settings, error) from None
        host, port = listener.getsockname()[:2]
        await _Server(config, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}").serve([listener])


def _bind(settings: Options) -> socket.socket:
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


def _tune_process() -> None:
    sys.setswitchinterval(0.001)  # a worker with a long prompt must hand the interpreter back between tokens
    gc.freeze()  # or each full collection walks every imported module, and streams stutter
