"""Ranks 1 and up as children of the process that is rank 0, for running shards without a launcher."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch.distributed as dist

from tgi_backends.common.errors import LoadError
from tgi_backends.engine.rank import load_rank
from tgi_backends.options.kvargs import Kvargs

_STARTED = b"started"


@contextmanager
def worker_ranks(kvargs: Kvargs) -> Iterator[Kvargs]:
    """Gives rank 0's kvargs. Afterwards the workers have ended, and this process can be part of another model."""
    if kvargs.world_size == 1:
        yield kvargs
        return
    if dist.is_initialized():
        raise LoadError("A process can have one torch.distributed group. Close the other LLM, or use world_size=1.")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        kvargs = replace(kvargs, master_addr="127.0.0.1", master_port=unused.getsockname()[1])
    with ExitStack() as stack:
        stack.callback(_leave_group, os.sched_getaffinity(0))
        workers = [stack.enter_context(_worker()) for _ in range(1, kvargs.world_size)]
        for rank, worker in enumerate(workers, 1):
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError):
                pickle.dump(replace(kvargs, tp_rank=rank), worker.stdin)
                worker.stdin.flush()
            if not worker.stdout.read().endswith(_STARTED):  # rank 0 would wait minutes for it to join
                raise LoadError(f"Rank {rank} could not start. Its error is above.")
        yield kvargs


@contextmanager
def _worker() -> Iterator["subprocess.Popen[bytes]"]:
    # In a session of its own, so that Ctrl-C reaches only the caller.
    worker = subprocess.Popen(
        [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        yield worker
    finally:
        worker.kill()
        worker.communicate()


def _leave_group(cpus: set[int]) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        with suppress(OSError):  # it has just ended
            os.sched_setaffinity(int(thread), cpus)  # as a rank, this process kept to its share of them


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def _main() -> None:
    kvargs = pickle.load(sys.stdin.buffer)
    os.write(1, _STARTED)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        load_rank(kvargs).follow()
    except LoadError as error:
        sys.exit(f"Rank {kvargs.tp_rank}: {error}")


if __name__ == "__main__":
    _main()
