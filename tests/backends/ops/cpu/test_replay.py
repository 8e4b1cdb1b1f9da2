import gc
import threading

import psutil
import pytest
import torch

from tests.backends.ops.cpu.inputs import REFERENCE, float_weight, integers
from tgi_backends.ops.cpu import CpuOps
from tgi_backends.ops.interface import Heads, WeightRows

HEADS = Heads(query=1, kv=1, size=4, group=1)


@pytest.fixture
def ops():
    return CpuOps(torch.float32, 3)


def test_a_replay_reads_new_contents_and_keeps_collectives_in_order(ops):
    x, rows, middle, out = torch.zeros(4, 3), integers([0]), torch.zeros(1, 3), torch.zeros(1, 3)

    def forward():
        ops.take_rows(x, rows, middle)
        ops.collective(lambda: middle.mul_(10))
        ops.run(lambda: ops.take_rows(middle, integers([0]), out))

    replay = ops.capture(forward)
    for row in 2, 3:
        x.normal_(), rows.fill_(row)
        replay()
        assert torch.equal(out[0], 10 * x[row])


def test_a_replay_keeps_its_memory_and_threads_alive():
    out, weight = torch.zeros(1, 300), torch.randn(300, 300)

    def capture():
        ops = CpuOps(torch.float32, 2)
        matrix = ops.pack([WeightRows(300, 300, lambda start, stop: weight[start:stop])])
        return ops.capture(lambda: ops.linear(torch.eye(300)[7:8], matrix, out))

    replay = capture()
    gc.collect()
    replay()
    assert torch.equal(out[0], weight[:, 7])


def test_a_failed_capture_leaves_nothing_behind(ops):
    x, out = torch.ones(1, 2), torch.zeros(1, 2)

    def forward():
        ops.take_rows(x, integers([0]), out)
        raise KeyError

    with pytest.raises(KeyError):
        ops.capture(forward)
    ops.run(lambda: None)
    assert not out.any()


@pytest.mark.parametrize(
    ("x", "problem"),
    [(torch.ones(2, 5), "shape"), (torch.ones(2, 4).half(), "float32"), (torch.ones(4, 2).T, "contiguous")],
)
def test_a_buffer_that_does_not_fit_is_refused(ops, x, problem):
    with pytest.raises(ValueError, match=problem):
        ops.linear(x, ops.pack([float_weight(3, 4)]), torch.empty(2, 3))


def test_a_wrong_index_or_cache_is_refused(ops):
    qkv = torch.ones(1, 12)
    with pytest.raises(ValueError, match="out of range"):
        ops.take_rows(qkv, integers([1]), torch.empty(1, 12))
    with pytest.raises(ValueError, match="outside the cache"):
        ops.rope_store(qkv, None, integers([8]), ops.allocate_cache(8, HEADS), HEADS, None)
    with pytest.raises(ValueError, match="not allocated by these kernels"):
        ops.rope_store(qkv, None, integers([0]), REFERENCE.allocate_cache(8, HEADS), HEADS, None)


def test_many_short_jobs_on_too_many_threads_lose_no_work():
    ops, x, weight = CpuOps(torch.float32, 8), torch.ones(1, 256), torch.eye(256).roll(1, 0)
    shift = ops.pack([WeightRows(256, 256, lambda start, stop: weight[start:stop])])
    x[0], y = torch.arange(256), torch.empty(1, 256)
    replay = ops.capture(lambda: [ops.linear(x, shift, y), ops.linear(y, shift, x)])
    for turn in range(1001):
        replay()
        if turn % 100 == 0:
            threading.Event().wait(0.002)  # so that the workers fall asleep
    assert torch.equal(x[0], torch.arange(256.0).roll(2 * 1001))


def test_a_cache_takes_memory_only_where_it_is_written(ops):
    heads, process = Heads(query=64, kv=64, size=64, group=1), psutil.Process()
    qkv, before = torch.ones(1, 3 * 64 * 64), process.memory_info().rss
    cache = ops.allocate_cache(16384, heads)
    ops.rope_store(qkv, None, integers([5]), cache, heads, None)
    assert process.memory_info().rss - before < cache.data.nbytes / 50
