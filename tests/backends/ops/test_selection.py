import sys
from types import SimpleNamespace

import pytest
import torch
from loguru import logger

from tgi_backends.checkpoints.errors import LoadError
from tgi_backends.checkpoints.kvargs import Kvargs
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.selection import select_device, select_ops
from tgi_backends.ops.self_check import SelfCheckError, check_ops

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)


class FakeOps(ReferenceOps):
    """Right, unless its name says which op to skip."""

    def __init__(self, dtype, name):
        super().__init__(CPU, dtype)
        self.name = name
        if name.startswith("broken "):
            setattr(self, name.removeprefix("broken "), lambda *arguments: None)


def settings(**values):
    return Kvargs.parse({"weight_dir": "unused", **values})


@pytest.fixture(autouse=True)
def log():
    lines, threads = [], torch.get_num_threads()
    sink = logger.add(lambda message: lines.append(message.record["message"]))
    yield lines
    logger.remove(sink)
    torch.set_num_threads(threads)


@pytest.fixture
def cpu_levels(monkeypatch):
    levels = []
    package = SimpleNamespace(
        available_levels=lambda: levels,
        default_threads=lambda ranks: 6 // ranks,
        CpuOps=lambda dtype, threads, level: FakeOps(dtype, level),
    )
    monkeypatch.setitem(sys.modules, "tgi_backends.ops.cpu", package)
    return levels


@pytest.fixture
def cards(monkeypatch):
    """Compute capabilities of cards that exist only as far as selection looks."""
    capabilities = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla {X}")
    package = SimpleNamespace(TritonOps=lambda device, dtype: FakeOps(dtype, "triton"))
    monkeypatch.setitem(sys.modules, "tgi_backends.ops.triton", package)
    return capabilities


@pytest.mark.parametrize("op", ["embed", "linear", "gated_linear", "add_norm", "rope_store", "attend", "choose"])
def test_the_check_names_a_broken_op(op):
    with pytest.raises(SelfCheckError, match=f"`{op}"):
        check_ops(FakeOps(torch.float32, f"broken {op}"))


def test_a_level_that_fails_gives_way_to_the_next(cpu_levels, log):
    cpu_levels += ["broken attend", "good", "slow"]
    ops = select_ops(settings(), "bfloat16", CPU)
    assert (ops.name, ops.dtype, torch.get_num_threads()) == ("good", torch.bfloat16, 1)
    assert "`attend" in log[0]
    assert log[1:] == ["Using the good kernels in bfloat16 on the CPU"]


def test_the_reference_is_the_last_resort_and_gets_the_rank_s_threads(cpu_levels, log):
    cpu_levels.append("broken linear")
    assert select_ops(settings(world_size=2), "float32", CPU).name == "reference"
    assert torch.get_num_threads() == 3
    assert "Falling back" in log[1]


def test_kernels_that_are_not_built_are_an_error_only_if_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "tgi_backends.ops.cpu", None)
    assert select_ops(settings(), "float32", CPU).name == "reference"
    with pytest.raises(LoadError, match=r"C\+\+ compiler"):
        select_ops(settings(kernels="cpu"), "float32", CPU)


def test_a_bad_setting_is_not_hidden_by_falling_back(monkeypatch):
    monkeypatch.setenv("LIGHTSHARD_CPU_LEVEL", "nonsense")
    with pytest.raises(LoadError, match="LIGHTSHARD_CPU_LEVEL"):
        select_ops(settings(), "float32", CPU)


def test_triton_needs_a_card_or_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "")
    with pytest.raises(LoadError, match="need a CUDA card"):
        select_ops(settings(kernels="triton"), "float32", CPU)


@pytest.mark.parametrize(
    ("stored", "asked", "dtype"),
    [("float32", None, torch.float16), ("bfloat16", None, torch.bfloat16), ("float16", "float32", torch.float32)],
)
def test_a_card_gets_triton_in_16_bits_unless_told(cards, stored, asked, dtype):
    cards.append((8, 0))
    ops = select_ops(settings(data_type=asked), stored, CARD)
    assert (ops.name, ops.dtype) == ("triton", dtype)


def test_one_old_card_gives_every_rank_float16_and_the_reference_in_one_line(cards, log):
    cards += [(9, 0), (7, 0)]
    ops = select_ops(settings(world_size=2), "bfloat16", CARD)
    assert (ops.name, ops.dtype) == ("reference", torch.float16)
    assert len(log) == 1
    assert "Tesla {X} has 7.0" in log[0]
    with pytest.raises(LoadError, match="compute capability"):
        select_ops(settings(world_size=2, kernels="triton"), "bfloat16", CARD)


def test_each_rank_takes_its_card(cards, monkeypatch):
    assert select_device(settings()) == CPU
    with pytest.raises(LoadError, match="No CUDA card"):
        select_device(settings(device="cuda"))
    cards += [(9, 0)] * 2
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [select_device(settings(tp_rank=3, world_size=4))] == current == [torch.device("cuda", 1)]
    assert select_device(settings(kernels="cpu")) == select_device(settings(device="cpu")) == CPU
