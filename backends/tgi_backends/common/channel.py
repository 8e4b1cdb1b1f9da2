"""How a child process reports to our launcher: one JSON object a line, on a pipe apart from its log.

Under any other parent there is no pipe, and nothing is sent.
"""

import contextlib
import json
import os
import threading
import time
from typing import Any, Literal, TypedDict, Unpack

from loguru import logger

CHANNEL_VARIABLE = "LIGHTSHARD_CHANNEL"  # the pipe's file descriptor
STANDBY_VARIABLE = "LIGHTSHARD_STANDBY"  # set for a rank that will be told its model on stdin
_ONE_WRITER = threading.Lock()

Heartbeat = Literal[
    "moving",  # it has finished a step, is computing one, or has no work
    "waiting",  # for other ranks
    "blocked",  # its main thread has stayed in one call, with collectives queued on its GPU
    "busy",  # none of those: it has work, and shows no progress
]


class Status(TypedDict, total=False):
    """A message has some of these keys. The launcher keeps the latest value of each."""

    ready: bool
    error: str  # why the child is about to exit
    failed_at: float  # on the host's monotonic clock
    # From `download-weights`
    model_path: str
    # From `check`
    device: str | None
    adapter_folders: dict[str, str]
    # From ranks. All but the heartbeat come from rank 0 alone
    heartbeat: Heartbeat
    capacity: int  # of the KV cache, in tokens
    max_seq_length: int
    router_traits: dict[str, Any]  # what it has learnt about the router, for its successor after a restart


def tell_launcher(**status: Unpack[Status]) -> None:
    if descriptor := os.environ.get(CHANNEL_VARIABLE):
        with _ONE_WRITER, contextlib.suppress(OSError), open(int(descriptor), "w", closefd=False) as pipe:
            pipe.write(json.dumps(status) + "\n")


def report_fatal(message: str) -> None:
    """Say why this process is about to exit. When one rank fails they all do, so our launcher logs only the first."""
    tell_launcher(error=message, failed_at=time.monotonic())
    logger.log("DEBUG" if os.environ.get(CHANNEL_VARIABLE) else "ERROR", "{}", message)
