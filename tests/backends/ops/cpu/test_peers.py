import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.backends.ops.cpu.inputs import REFERENCE
from tgi_backends.ops.cpu import CpuOps
from tgi_backends.ops.cpu.peers import HostPeers

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shards share memory only on Linux")

RANKS = 3
joined = {}


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    joined["ops"] = CpuOps(torch.float32, 2)
    joined["peers"] = HostPeers.join(joined["ops"])


@pytest.fixture(scope="module")
def on_every_rank(tmp_path_factory):
    """Starts `task(rank, ...)` in each rank's own process, and gives the futures."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        ranks = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(RANKS)]

        def start(task, *arguments):
            return [process.submit(task, rank, *arguments) for rank, process in enumerate(ranks)]

        results(start(join, (tmp_path_factory.mktemp("peers") / "store").as_uri()))
        yield start


def results(futures):
    return [future.result(timeout=120) for future in futures]


def rows_of(rank, shape):
    return np.random.default_rng(rank).standard_normal(shape, np.float32)


def sum_twice(rank, shape):
    x = torch.from_numpy(rows_of(rank, shape))
    replay = joined["ops"].capture(lambda: joined["peers"].all_reduce(x))
    replay()
    time.sleep(0.01 * rank)  # so that the others fall asleep
    replay()
    return x.numpy()


@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (1100, 1001)])
def test_every_rank_gets_the_same_sum(on_every_rank, shape):
    once = sum(rows_of(rank, shape) for rank in range(RANKS))
    for result in results(on_every_rank(sum_twice, shape)):
        assert np.array_equal(result, once + once + once)


def gather(rank, edges):
    out = torch.empty(5, edges[-1])
    own = torch.from_numpy(rows_of(0, out.shape))[:, edges[rank] : edges[rank + 1]]
    joined["peers"].gather_columns(own, edges[rank], out)
    return out.numpy()


def test_uneven_columns_are_gathered(on_every_rank):
    for result in results(on_every_rank(gather, [0, 9, 9, 20])):
        assert np.array_equal(result, rows_of(0, (5, 20)))


def pass_messages(rank, messages):
    peers = joined["peers"]
    return [peers.receive() if rank else peers.send(message) for message in messages]


def test_messages_arrive_whole_and_in_order(on_every_rank):
    lengths = [0, 1, 254, 255, 256, 511, 512, 2_000_000, *range(300)]
    messages = [np.arange(-7, length - 7, dtype=np.int32) for length in lengths]
    for received in results(on_every_rank(pass_messages, messages))[1:]:
        assert all(map(np.array_equal, received, messages))


def join_with_one_reference_rank(rank):
    return HostPeers.join(REFERENCE if rank == 2 else joined["ops"])


def test_no_rank_shares_memory_unless_all_can(on_every_rank):
    assert results(on_every_rank(join_with_one_reference_rank)) == [None] * RANKS


def lose_rank_zero(rank):
    return joined["peers"].receive() if rank else os._exit(1)


def test_the_others_notice_when_a_rank_ends(on_every_rank):
    """Last, since it ends a process of the fixture."""
    lost, *others = on_every_rank(lose_rank_zero)
    assert isinstance(lost.exception(timeout=60), BrokenProcessPool)
    assert [str(other.exception(timeout=60)) for other in others] == ["shard 0 has ended"] * 2
