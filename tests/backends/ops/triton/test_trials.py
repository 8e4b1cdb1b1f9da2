"""The real ops under the real tuner. Only the stopwatch is scripted."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu.synthetic import random_weight
from tests.backends.ops.test_selection import select
from tests.backends.ops.triton.comparing import activations, blank
from tests.backends.ops.triton.test_attention import SMALL, check_attention
from tgi_backends.ops.triton import ops as triton_ops
from tgi_backends.ops.triton import tuning
from tgi_backends.ops.triton.tuning import Tuner


class EverFaster:
    """A stopwatch by which a shape's last candidate wins, if it passes its trial."""

    def __init__(self):
        self.timed = 0

    def describe_gpu(self):
        return "H100"

    def milliseconds(self, call):
        call()
        self.timed += 1
        return 0.5**self.timed

    def check_gpu(self):
        raise AssertionError("The tuner asks only after a candidate has failed its trial.")


@pytest.fixture(autouse=True)
def stopwatch(monkeypatch, tmp_path):
    stopwatch = EverFaster()
    monkeypatch.setenv("KERNEL_TUNING", "on")
    monkeypatch.setattr(tuning, "_SECONDS", 3600)  # the interpreter is slow
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_ops, "Tuner", lambda device: Tuner(device, stopwatch))
    return stopwatch


@pytest.fixture
def choices(monkeypatch):
    """For each launch that had a choice, whether it ran the last candidate."""

    def recording(tuner, shape, candidates, *others, choose=Tuner.choose):
        chosen = choose(tuner, shape, candidates, *others)
        if len(candidates) > 1:
            choices.append(chosen == candidates[-1])
        return chosen

    choices = []
    monkeypatch.setattr(Tuner, "choose", recording)
    return choices


@pytest.mark.parametrize(("block_format", "rows"), [(None, 1), ("INT4_G128", 1), ("Q8_0", 40)])
def test_a_matmul_runs_the_winner_of_its_trial(make_ops, choices, block_format, rows):
    ops = make_ops(torch.float16)
    matrix = ops.pack_gated(*(random_weight(24, 256, block_format) for _ in range(2)))
    for _ in range(2):
        ops.gated_linear(activations(ops, rows, 256), matrix, blank(ops, rows, 24))
        ops.tune()
    assert choices == [False, True]


@pytest.mark.slow
def test_attention_runs_the_winners_of_its_trials(make_ops, reference, choices):
    ops = make_ops(torch.float16)
    for _ in range(2):
        check_attention(ops, reference, SMALL, [(1, 5), (30, 30)], alibi=True, window=100, scale=0.5, soft_cap=2)
        ops.tune()
    assert choices == [False, False, True, True]


@pytest.mark.slow
def test_the_shapes_of_the_self_check_are_not_timed(device, stopwatch, choices):
    select(device=device, kernels="triton", data_type="float16").tune()
    assert choices
    assert not stopwatch.timed
