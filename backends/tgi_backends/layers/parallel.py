"""The ranks of one model and their collectives."""

import json
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from tgi_backends.common.errors import LoadError
from tgi_backends.layers.activity import ACTIVITY
from tgi_backends.ops.interface import Ops
from tgi_backends.options.kvargs import Kvargs

if TYPE_CHECKING:
    from tgi_backends.ops.cpu.peers import HostPeers

_JOIN_TIMEOUT = timedelta(minutes=10)
# Ranks wait for the next step in a gloo group, however long the server is idle.
_IDLE_TIMEOUT = timedelta(days=3650)


class Group:
    """Uses the default process group, and starts it unless the caller has. One rank needs none.

    On the C++ kernels, ranks of one host then exchange everything through shared memory.
    """

    def __init__(self, kvargs: Kvargs, device: torch.device) -> None:
        self.rank, self.size = kvargs.tp_rank, kvargs.world_size
        self._is_one_host = kvargs.nnodes == 1
        self._peers: HostPeers | None = None
        if self.size == 1:
            return
        if not dist.is_initialized():
            with ACTIVITY:
                _join(kvargs, device)
        if (dist.get_rank(), dist.get_world_size()) != (self.rank, self.size):
            raise LoadError(
                f"tp_rank {self.rank} of world_size {self.size} disagrees with the process group, where this is "
                f"rank {dist.get_rank()} of {dist.get_world_size()}. Pass the group's values."
            )
        with ACTIVITY:
            self._host = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT))

    def attach(self, ops: Ops[Any, Any]) -> None:
        """Set the ops that record the collectives. Not in `__init__`, since the ranks need the group to choose them."""
        self._ops = ops
        if self.size > 1 and self._is_one_host and ops.name.startswith("cpu"):
            self._share_memory()

    def all_reduce(self, x: Tensor) -> None:
        """Add up every rank's `x`, at this point of a forward pass."""
        if self._peers:
            self._peers.all_reduce(x)
        elif self.size > 1:
            self._ops.collective(lambda: _all_reduce(x))

    def gather_columns(self, own: Tensor, shares: Sequence[range], scratch: list[Tensor], out: Tensor) -> None:
        """Put each rank's `own` in its share of the columns of rank 0's `out`, at this point of a forward pass.

        `own` is as wide as the widest share, and on rank 0 `scratch` holds one like it for each rank.
        """

        def gather() -> None:
            with ACTIVITY:
                dist.gather(own, scratch or None, dst=0)
            for share, part in zip(shares, scratch, strict=self.rank == 0):
                out[:, share.start : share.stop] = part[:, : len(share)]

        if self._peers:
            self._peers.gather_columns(own[:, : len(shares[self.rank])], shares[self.rank].start, out)
        else:
            self._ops.collective(gather)

    def share_gathered(self, out: Tensor) -> None:
        """Give every rank what `gather_columns` gave rank 0. In shared memory they all have it already."""
        if self.size > 1 and not self._peers and len(out):
            self.broadcast(out)

    def broadcast(self, x: Tensor) -> None:
        with ACTIVITY:
            dist.broadcast(x, 0)

    def least(self, value: int) -> int:
        """The smallest of all ranks' values. Returns only when every rank has called it."""
        if self.size == 1:
            return value
        values = torch.tensor([value])
        with ACTIVITY:
            dist.all_reduce(values, dist.ReduceOp.MIN, group=self._host)
        return int(values)

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in order of rank. It travels as JSON, so that nothing is unpickled."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        own = torch.tensor(list(text.ljust(-self.least(-len(text)))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        with ACTIVITY:
            dist.all_gather(texts, own, group=self._host)
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def send(self, words: np.ndarray) -> None:
        """From rank 0, give int32 `words` to every other rank's `receive`."""
        if self._peers:
            self._peers.send(words)
            return
        self._spread(torch.tensor([len(words)]))
        if len(words):
            self._spread(torch.from_numpy(words))

    def receive(self) -> np.ndarray:
        if self._peers:
            return self._peers.receive()
        length = torch.zeros(1, dtype=torch.int64)
        self._spread(length)
        words = torch.empty(int(length), dtype=torch.int32)
        if len(words):
            self._spread(words)
        return words.numpy()

    def _spread(self, x: Tensor) -> None:
        with ACTIVITY:
            dist.broadcast(x, 0, group=self._host)

    def _share_memory(self) -> None:
        from tgi_backends.ops.cpu.peers import HostPeers

        with ACTIVITY:
            self._peers = HostPeers.join(self._ops, self._host)
        if self._peers:
            ACTIVITY.is_ahead = self._peers.is_ahead
            self._peers.keep_to_own_cores()


def _all_reduce(x: Tensor) -> None:
    ACTIVITY.queues_collectives = x.is_cuda
    with ACTIVITY:
        dist.all_reduce(x)


def _join(kvargs: Kvargs, device: torch.device) -> None:
    rank, size, port = kvargs.tp_rank, kvargs.world_size, kvargs.master_port
    if device.type == "cuda" and kvargs.local_size > (gpus := torch.cuda.device_count()):
        raise LoadError(f"--num-shard {size} needs a GPU for each shard, and a host has {gpus}. Lower it.")
    try:
        address = socket.gethostbyname(kvargs.master_addr)
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
        interface = _interface_towards(address)
    except OSError as error:
        raise LoadError(
            f"The shards cannot meet at {kvargs.master_addr}:{port}: {error.strerror}. "
            "Choose another --master-addr or --master-port."
        ) from None
    if interface:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = os.environ.get(variable, "").strip() or interface
    store = dist.TCPStore(address, port, size, rank == 0, _JOIN_TIMEOUT, master_listen_fd=listener)
    if device.type == "cuda":
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _interface_towards(address: str) -> str | None:
    """Gloo would listen wherever the host's name resolves, which may be loopback or a public network."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # sends nothing
        own = probe.getsockname()[0]
    names = (name for name, bound in psutil.net_if_addrs().items() if any(each.address == own for each in bound))
    return next(names, None)
