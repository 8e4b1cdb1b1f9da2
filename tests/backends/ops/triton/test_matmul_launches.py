"""What Llama-3.1-8B's matmuls ask of an H100, seen on tensors without memory, which no op can read on the host."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.synthetic import random_updates, shuffled
from tgi_backends.checkpoints.sources.stored import bytes_of
from tgi_backends.ops import interface
from tgi_backends.ops.interface import Routing, SamplingTensors, WeightRows

HIDDEN, INNER, MULTIPROCESSORS = 4096, 14336, 132
SHAPES = [(6144, HIDDEN, False), (HIDDEN, HIDDEN, False), (INNER, HIDDEN, True), (HIDDEN, INNER, False)]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(rows, columns, block_format):
    width, dtype = (bytes_of(block_format, columns), torch.uint8) if block_format else (columns, torch.bfloat16)
    return WeightRows(rows, columns, lambda start, stop: empty(stop - start, width, dtype=dtype), block_format)


def make_ops(capability=90):
    from tgi_backends.ops.triton import TritonOps
    from tgi_backends.ops.triton.launch import Gpu

    return TritonOps(torch.device("meta"), torch.bfloat16, Gpu(MULTIPROCESSORS, 227 << 10, capability))


def matmul(ops, part, is_gated):
    """A call that takes the number of rows."""
    matrix, op = (ops.pack_gated(part, part), ops.gated_linear) if is_gated else (ops.pack([part]), ops.linear)
    x, out = empty(8192, part.columns), empty(8192, part.rows)
    return lambda rows: op(x[:rows], matrix, out[:rows])


@pytest.fixture
def launches(monkeypatch):
    """Kernels are not run but listed here, as `(kernel, grid, arguments)`."""
    from triton.runtime import KernelInterface

    def launcher(kernel, grid):
        return lambda *arguments, **options: seen.append((kernel.fn, grid, arguments))

    seen = []
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    monkeypatch.setattr(interface, "_WEIGHTS_PER_READ", 1 << 40)
    return seen


@pytest.mark.parametrize("block_format", ["INT4_G128", "Q4_K", "Q8_0", "FP8_G128"])
def test_decoding_has_a_program_for_each_multiprocessor(launches, block_format):
    for outputs, width, is_gated in SHAPES:
        run = matmul(make_ops(), weight(outputs, width, block_format), is_gated)
        for rows in (1, 8, 32, 64, 128):
            run(rows)
            assert MULTIPROCESSORS <= torch.Size(launches[-1][1]).numel() <= 4 * MULTIPROCESSORS


@pytest.mark.parametrize(("block_format", "bits"), [("INT4_G128", 4.25), ("Q4_K", 5), ("Q8_0", 8.5)])
def test_bits_read_for_each_weight(launches, block_format, bits):
    planes = make_ops().pack([weight(HIDDEN, HIDDEN, block_format)]).matmuls[0].factor.weight
    assert 8 * sum(plane.nbytes for plane in planes if torch.is_tensor(plane)) == bits * HIDDEN**2


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(result.alias_info is None for result in op._schema.returns):
            self.ops.append(op)
        return op(*args, **(kwargs or {}))


def variant(argument):
    """What Triton compiles a kernel for, given that the numbers of rows are not among it."""
    if isinstance(argument, tuple):
        return tuple(map(variant, argument))
    return argument.dtype if torch.is_tensor(argument) else getattr(argument, "value", argument)


def variants(launches):
    return {
        (kernel, *(variant(value) for name, value in zip(kernel.__code__.co_varnames, values) if name != "count"))  # noqa: B905
        for kernel, _, values in launches
    }


@pytest.mark.parametrize("block_format", [None, "INT4_G128", "FP8_G128"])
@pytest.mark.parametrize("pick", [0, 1, -1])
def test_after_warm_up_no_step_allocates_or_compiles(launches, monkeypatch, block_format, pick):
    ops, part = make_ops(), weight(1024, 1024, block_format)
    calls = [matmul(ops, weight(INNER, HIDDEN, block_format), True), matmul(ops, shuffled(part, 1000), False)]
    experts = ops.pack_experts([part] * 4, [part] * 4, [part] * 4)
    updates = ops.pack_low_rank(random_updates(1024, 1024))
    x, floats, ids = empty(8192, 1024), empty(8192, 5, dtype=torch.float32), empty(8192, dtype=torch.int32)
    routings = [Routing(2), Routing(2, "sigmoid", floats[0, :4], groups=2, scales_inputs=True)]
    is_tuned = False

    def step(rows):
        for call in calls:
            call(rows)
        for routing in routings:
            ops.mix_experts(x[:rows], floats[:rows, :4], experts, routing, x[:rows])
        ops.add_low_rank(x[:rows], ids[:rows], updates, x[:rows])
        ops.sample(floats[:rows], SamplingTensors(floats[:rows], ids[:rows, None], True), ids[:rows], floats[:rows, 0])

    def choose(shape, candidates, make_trial, rows):
        return candidates[pick % len(candidates)] if is_tuned else candidates[0]

    monkeypatch.setattr(ops.tuner, "choose", choose)
    for rows in (8192, 256, 128, 64, 32, 16, 1):
        step(rows)
    is_tuned = True
    for rows in (1024, 256, 128, 64, 32, 16, 1):  # as the tuner's trials do
        step(rows)
    compiled = variants(launches)
    with Allocations() as allocations:
        for rows in (2, 17, 63, 100, 255, 257, 8191):
            step(rows)
    assert not allocations.ops
    assert variants(launches) == compiled


@pytest.mark.slow
def test_the_compiled_kernels_are_pipelined_and_use_the_tensor_cores(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    subprocess.run(
        [sys.executable, "-m", "tests.backends.ops.triton.test_matmul_launches"],
        env=environment,
        cwd=Path(__file__).parents[4],
        check=True,
    )
    kernels = [path.read_text() for path in tmp_path.glob("*/_multiply_rows.ptx")]
    multiplies = {re.search(r"\b(wgmma|mma)\.(?:mma_async|sync)\S*\.(e4m3|bf16)\b", ptx).groups() for ptx in kernels}
    assert multiplies == {("wgmma", "bf16"), ("wgmma", "e4m3"), ("mma", "e4m3")}
    for ptx in kernels:
        assert "cp.async" in ptx
        # The only atomic is the count of arrivals, so the order of the programs cannot change a sum.
        assert all(atomic.endswith("32") and ".f" not in atomic for atomic in re.findall(r"\b(?:atom|red)\.\S+", ptx))


if __name__ == "__main__":
    from benchmarks.gpu.absent_gpu import AbsentGpu

    for capability, block_format in ((90, "INT4_G128"), (90, "FP8_G128"), (89, "FP8_G128")):
        AbsentGpu(capability).activate()
        matmul(make_ops(capability), weight(256, HIDDEN, block_format), False)(1)
