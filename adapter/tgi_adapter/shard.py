"""One rank's process: load, serve, and stop. Rank 0 answers gRPC; the others run the steps that it sends."""

import os
import select
import signal
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger

from tgi_adapter import sockets
from tgi_adapter.heartbeat import start_heartbeat
from tgi_adapter.summary import log_summary
from tgi_backends.common.channel import report_fatal, tell_launcher
from tgi_backends.common.heap import lasting_objects
from tgi_backends.hub import identity
from tgi_backends.layers.activity import ACTIVITY
from tgi_backends.options.schema import Options

if TYPE_CHECKING:
    from tgi_backends.engine.engine import Engine

_FAILURE_POLL = 1.0
_CLOSE_TIMEOUT = 5.0


def run_shard(kvargs: dict[str, Any], options: Options) -> int:
    """Serve until a signal or a failure, and return the exit status."""
    started = time.monotonic()
    path = _begin(options)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing needs cleaning up until there is a socket

    import_engine()
    from tgi_backends.engine.rank import load_rank

    rank = load_rank(kvargs)
    identity.require_unchanged(identity.from_environment(os.environ))  # files may be replaced during a long load
    if rank.engine is not None:
        log_summary(rank.model, options)
    signals = _signal_pipe()
    try:
        if rank.engine is not None:
            status = _serve_grpc(rank.engine, path, signals, started)
        else:
            # This thread is about to block in collectives, where Python's signal handlers never run.
            threading.Thread(target=_exit_on_signal, args=(signals, path), daemon=True).start()
            with sockets.placeholder(path):
                logger.info("Shard ready in {:.1f} s", time.monotonic() - started)
                tell_launcher(ready=True)
                status = 0 if rank.follow() else 1
            if not status:
                time.sleep(_FAILURE_POLL)  # rank 0 was told to stop; let it exit first, so that a launcher names it
    finally:
        path.unlink(missing_ok=True)
    # Closing waits for the other ranks, which may be gone.
    deadline = threading.Timer(_CLOSE_TIMEOUT, os._exit, [status])
    deadline.daemon = True
    deadline.start()
    rank.close()
    return status


def import_engine() -> None:
    """This brings in torch, which takes most of a small model's start."""
    with lasting_objects():
        import_module("tgi_backends.engine.rank")


def run_idle_shard(options: Options) -> None:
    """A spare rank, for a model that cannot be sharded. Launchers wait for its socket, and fail if it exits."""
    ACTIVITY.idle = True
    path = _begin(options)
    signals = _signal_pipe()
    with sockets.placeholder(path):
        logger.info("This shard stays idle")
        tell_launcher(ready=True)
        _exit_on_signal(signals, path)


def _begin(options: Options) -> Path:
    start_heartbeat()
    return claim_socket(options)


def claim_socket(options: Options) -> Path:
    path = Path(f"{Path(options.uds_path).absolute()}-{options.rank or 0}")
    sockets.claim(path)
    return path


def _serve_grpc(engine: "Engine", path: Path, signals: int, started: float) -> int:
    from tgi_adapter.rpc import start_server

    server = start_server(engine, path)
    logger.info("Shard ready in {:.1f} s at {}", time.monotonic() - started, path)
    tell_launcher(ready=True, capacity=engine.info.capacity, max_seq_length=engine.info.max_seq_length)
    while not engine.failure and not select.select([signals], [], [], _FAILURE_POLL)[0]:
        pass
    server.stop(grace=None)
    if engine.failure:
        report_fatal(f"The engine has stopped: {engine.failure}")
        return 1
    return 0


def _signal_pipe() -> int:
    """A descriptor that becomes readable on SIGTERM or SIGINT."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return readable


def _exit_on_signal(signals: int, path: Path) -> None:
    os.read(signals, 1)
    path.unlink(missing_ok=True)
    os._exit(0)
