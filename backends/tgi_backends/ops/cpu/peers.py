"""Collectives between the ranks of one host, through shared memory. They are replayed like any other op."""

import fcntl
import mmap
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tgi_backends.ops.cpu.machine import cpus_of_rank
from tgi_backends.ops.cpu.ops import CpuOps
from tgi_backends.ops.cpu.program import OpCode
from tgi_backends.ops.interface import Ops

_BYTES_PER_RANK = 4 << 20
_HEADER_BYTES = 128  # for each rank, as in collective.cpp; it starts with how many times the rank has written
# `send` cuts a message into rows of this many words. The first starts with the length, and is all that most steps need.
_MESSAGE_WIDTH = 256


class HostPeers:
    """Every rank makes the same calls in the same order. Waiting for a rank that has ended raises RuntimeError."""

    def __init__(self, ops: CpuOps, file: int, rank: int, ranks: int) -> None:
        self._ops = ops
        self._rank, self._ranks = rank, ranks
        self._shared = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._fields = (self._shared.data_ptr(), len(self._shared), file, rank, ranks)
        first_row = torch.zeros(1, _MESSAGE_WIDTH)
        self._first_words = first_row.numpy().view(np.int32)[0]
        self._spread_first_row = ops.capture(lambda: self._spread(first_row))

    @classmethod
    def join(cls, ops: Ops[Any, Any], group: dist.ProcessGroup | None = None) -> Self | None:
        """Called by every rank of `group`. Gives None to all, unless all run the C++ kernels on one Linux host."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        offer = torch.tensor(_create_file(ranks) if rank == 0 else (0, 0, 0))
        dist.broadcast(offer, 0, group)
        process, file, token = offer.tolist()
        path, peers = Path(f"/proc/{process}/fd/{file}"), None
        with suppress(OSError):
            # On another host, the path names nothing or something else.
            if isinstance(ops.recorder, CpuOps) and _name_file(token) in str(path.readlink()):
                peers = cls(ops.recorder, os.open(path, os.O_RDWR), rank, ranks)
        all_joined = torch.tensor(int(peers is not None))
        dist.all_reduce(all_joined, dist.ReduceOp.MIN, group)
        return peers if all_joined else None

    def keep_to_own_cores(self) -> None:
        """Bind this process's threads. Call it before loading, so that the weights land on the cores' NUMA node."""
        cpus = cpus_of_rank(self._rank, self._ranks)
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # it has just ended
                os.sched_setaffinity(int(thread.name), cpus)

    def is_ahead(self) -> bool:
        """Whether this rank has reached a collective that another has not. Any thread may ask."""
        written = self._shared.numpy()[: self._ranks * _HEADER_BYTES].view(np.uint32)[:: _HEADER_BYTES // 4].copy()
        return bool((written[self._rank] - written == 1).any())

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` with the sum of every rank's."""
        self._collective(x, x, sums=True)

    def gather_columns(self, own: Tensor, first_column: int, out: Tensor) -> None:
        """Fill `out` on every rank with the ranks' columns, which must cover it between them."""
        self._collective(own, out, first_column=first_column)

    def send(self, words: np.ndarray) -> None:
        """From rank 0, give int32 `words` to every other rank's `receive`."""
        first, rest = words[: _MESSAGE_WIDTH - 1], words[_MESSAGE_WIDTH - 1 :]
        self._first_words[0] = len(words)
        self._first_words[1 : 1 + len(first)] = first
        self._spread_first_row()
        if len(rest):
            self._spread_words(np.pad(rest, (0, -len(rest) % _MESSAGE_WIDTH)))

    def receive(self) -> np.ndarray:
        self._spread_first_row()
        length = int(self._first_words[0])
        rest = np.empty(length - length % _MESSAGE_WIDTH, np.int32)
        if len(rest):
            self._spread_words(rest)
        return np.concatenate([self._first_words[1:], rest])[:length]

    def _spread_words(self, words: np.ndarray) -> None:
        self._spread(torch.from_numpy(words.view(np.float32)).view(-1, _MESSAGE_WIDTH))

    def _spread(self, rows: Tensor) -> None:
        self.gather_columns(rows if self._rank == 0 else rows[:, :0], 0, rows)

    def _collective(self, x: Tensor, out: Tensor, *, sums: bool = False, first_column: int = 0) -> None:
        program = self._ops.program
        program.tensors.append(self._shared)
        rows = (*program.rows(x), *program.rows(out, len(x)))
        self._ops.record(OpCode.COLLECTIVE, (*rows, sums, first_column, *self._fields))


def _name_file(token: int) -> str:
    return f"lightshard-{token:016x}"


def _create_file(ranks: int) -> tuple[int, int, int]:
    """Make the shared file, and give its process, descriptor and token, or zeros. It leaves nothing in /dev/shm."""
    token = secrets.randbits(63)
    try:
        file = os.memfd_create(_name_file(token))
        os.fchmod(file, 0o600)
        os.ftruncate(file, ranks * _BYTES_PER_RANK)
    except (AttributeError, OSError):
        return 0, 0, 0
    return os.getpid(), file, token
