import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from loguru import logger

from tests.backends.ops.usages import settings, usage_of
from tests.support.tiny_models import SIZES
from tgi_backends.architectures.registry import describe
from tgi_backends.common.errors import LoadError
from tgi_backends.common.settings import Settings
from tgi_backends.ops.compact import CompactOps
from tgi_backends.ops.gpus import settle_kernel_cache
from tgi_backends.ops.selection import select_device, select_ops

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PINNED_TORCH = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
own = threading.local()  # `rank`, where threads play the ranks


class FakeOps(CompactOps):
    """Right, unless its name says which op to skip."""

    def __init__(self, dtype, name):
        super().__init__(CPU, dtype)
        self.name = name
        if name == "crashes":
            raise RuntimeError("some source\nits cause")
        if name.startswith("broken "):
            setattr(self, name.removeprefix("broken "), lambda *arguments: None)


def select(stored="float32", device=CPU, all_gather=lambda value: [value], **values):
    usage = usage_of()
    usage = replace(usage, spec=replace(usage.spec, stored_dtype=stored))
    return select_ops(settings(**values), usage, device, all_gather)


def on_two_ranks(task):
    barrier, values = threading.Barrier(2, timeout=60), [None, None]

    def all_gather(value):
        values[own.rank] = json.dumps(value)
        barrier.wait()
        found = list(map(json.loads, values))
        barrier.wait()
        return found

    def play(rank):
        own.rank = rank
        return task(rank, all_gather)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(play, rank) for rank in range(2)]


@pytest.fixture(autouse=True)
def log():
    lines, threads = [], torch.get_num_threads()
    sink = logger.add(lambda message: lines.append(message.record["message"]))
    yield lines
    logger.remove(sink)
    torch.set_num_threads(threads)


@pytest.fixture
def cpu(monkeypatch):
    package = SimpleNamespace(
        levels=[],
        available_levels=lambda: package.levels,
        default_threads=lambda ranks: 6 // ranks,
        CpuOps=lambda dtype, threads, level: FakeOps(dtype, level),
    )
    monkeypatch.setitem(sys.modules, "tgi_backends.ops.cpu", package)
    return package


@pytest.fixture
def gpus(monkeypatch):
    """Compute capabilities of GPUs that exist only as far as selection looks."""
    capabilities = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla {X}")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: PINNED_TORCH)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    package = SimpleNamespace(TritonOps=lambda device, dtype: FakeOps(dtype, "triton"))
    monkeypatch.setitem(sys.modules, "tgi_backends.ops.triton", package)
    return capabilities


def test_a_kernel_that_fails_gives_way_alone_and_loudly(cpu, log):
    cpu.levels += ["broken attend", "broken sample", "crashes"]
    ops = select("bfloat16", kernels="cpu")
    assert (ops.name, ops.fallbacks) == ("broken attend", {"attend": "broken sample"})
    assert (ops.dtype, torch.get_num_threads()) == (torch.bfloat16, 1)
    assert "`attend` failed" in log[0]
    assert log[2] == "Falling back to the slower broken sample kernels for: attend"


def test_the_reference_is_the_last_resort_and_gets_the_rank_s_threads(cpu, log):
    cpu.levels.append("crashes")
    ops = select(world_size=2)
    assert (type(ops), ops.fallbacks, torch.get_num_threads()) == (CompactOps, {"all": "reference"}, 3)
    assert log[0].endswith("start-up check: its cause")


def test_kernels_that_were_asked_for_do_not_fall_back_to_the_reference(cpu):
    cpu.levels.append("broken attend")
    with pytest.raises(LoadError, match=r"check in attend.*--kernels auto"):
        select(kernels="cpu")


def test_kernels_that_are_not_built_are_an_error_only_if_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "tgi_backends.ops.cpu", None)
    assert select().fallbacks == {"all": "reference"}
    with pytest.raises(LoadError, match=r"C\+\+ compiler"):
        select(kernels="cpu")


def test_a_bad_setting_is_not_hidden_by_falling_back(monkeypatch):
    monkeypatch.setenv("LIGHTSHARD_CPU_LEVEL", "nonsense")
    with pytest.raises(LoadError, match="LIGHTSHARD_CPU_LEVEL"):
        select()


def test_ranks_take_the_best_level_that_both_have_and_share_their_failures(cpu, log):
    cpu.available_levels = lambda: ["new", "old"][own.rank :]
    cpu.CpuOps = lambda dtype, threads, level: FakeOps(dtype, "broken add_norm" if own.rank else level)
    first, second = (each.result() for each in on_two_ranks(lambda rank, all_gather: select(all_gather=all_gather)))
    assert (first.name, first.fallbacks, second.fallbacks) == ("old", *[{"add_norm": "reference"}] * 2)
    assert "(rank 1)" in log[0]


def test_ranks_that_were_told_different_types_all_refuse():
    for each in on_two_ranks(lambda rank, all_gather: select(all_gather=all_gather, data_type=("fp32", "fp16")[rank])):
        assert "same --dtype" in str(each.exception())


def test_triton_needs_a_gpu_or_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "")
    with pytest.raises(LoadError, match="need a CUDA GPU"):
        select(kernels="triton")


@pytest.mark.parametrize(
    ("stored", "asked", "dtype"),
    [("float32", None, torch.float16), ("bfloat16", None, torch.bfloat16), ("float16", "float32", torch.float32)],
)
def test_a_gpu_gets_triton_in_16_bits_unless_told(gpus, stored, asked, dtype):
    gpus.append((8, 0))
    ops = select(stored, GPU, data_type=asked)
    assert (ops.name, ops.dtype, ops.fallbacks) == ("triton", dtype, {})


@pytest.mark.parametrize("family", ["gemma", "gemma2", "gemma3_text", "t5", "mt5"])
@pytest.mark.parametrize(
    ("stored", "asked", "dtype"),
    [("float32", None, torch.bfloat16), ("float16", None, torch.bfloat16), ("float16", "float16", torch.float16)],
)
def test_gemma_and_t5_get_float16_on_a_gpu_only_if_asked(gpus, family, stored, asked, dtype):
    gpus.append((8, 0))
    spec = replace(describe(Settings(SIZES | {"model_type": family, "d_ff": 8}, "config.json")), stored_dtype=stored)
    usage, kvargs = replace(usage_of(), spec=spec), settings(data_type=asked, kernels="reference")
    assert select_ops(kvargs, usage, GPU, lambda value: [value]).dtype == dtype


@pytest.mark.parametrize(("capability", "name"), [((7, 5), "triton"), ((7, 0), "reference")])
def test_one_old_gpu_decides_for_every_rank(gpus, capability, name):
    gpus += [(9, 0), capability]
    chosen = on_two_ranks(lambda rank, all_gather: select("bfloat16", torch.device("cuda", rank), all_gather))
    assert [(each.result().name, each.result().dtype) for each in chosen] == [(name, torch.float16)] * 2


@pytest.mark.parametrize(
    ("targets", "served", "refused"),
    [
        (PINNED_TORCH, [(7, 5), (8, 9), (10, 3), (12, 1)], [(6, 1), (7, 0), (11, 0), (13, 0)]),
        (["sm_86", "compute_90"], [(8, 9), (12, 0)], [(8, 0)]),
        (["sm_100a", "compute_120f"], [(10, 0), (12, 1)], [(10, 3), (13, 0)]),
    ],
)
def test_a_gpu_that_torch_has_no_code_for_is_refused(gpus, monkeypatch, targets, served, refused):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    for capability in served:
        gpus[:] = [capability]
        assert select_device(settings()) == GPU
    for capability in refused:
        gpus[:] = [capability]
        with pytest.raises(LoadError, match=f"only for {targets[0]}.*Install a build"):
            select_device(settings())


def test_each_rank_takes_its_gpu(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # hides this machine's own
    assert select_device(settings()) == CPU
    with pytest.raises(LoadError, match="No CUDA GPU"):
        select_device(settings(device="cuda"))
    gpus += [(9, 0)] * 2
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [select_device(settings(tp_rank=3, world_size=4))] == current == [torch.device("cuda", 1)]
    assert select_device(settings(kernels="cpu")) == select_device(settings(device="cpu")) == CPU


@pytest.mark.parametrize(("cuda", "remedy"), [("13.2", "shows CUDA 13.2 or later"), (None, "no CUDA support")])
def test_gpus_that_torch_cannot_use_are_not_passed_over_in_silence(gpus, log, monkeypatch, tmp_path, cuda, remedy):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0, GPU-a, 81000, 80000")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device(settings()) == CPU
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert select_device(settings(kernels="cpu")) == CPU
    assert not log
    assert select_device(settings()) == CPU
    (warning,) = log
    assert all(text in warning for text in ("ON THE CPU", remedy, "TORCH_BACKEND"))
    with pytest.raises(LoadError, match=remedy):
        select_device(settings(device="cuda"))


def test_a_kernel_cache_that_cannot_be_written_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTSHARD_SCRATCH", str(tmp_path))
    (tmp_path / "file").touch()
    for folder, is_kept in ((tmp_path / "new/triton", True), (tmp_path / "file/triton", False)):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
        settle_kernel_cache()
        assert os.access(os.environ["TRITON_CACHE_DIR"], os.W_OK)
        assert (os.environ["TRITON_CACHE_DIR"] == str(folder)) == is_kept
