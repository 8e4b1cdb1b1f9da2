import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tgi_backends.common.errors import LoadError
from tgi_backends.ops.cpu import available_levels, default_threads, machine

V2 = {"proc/self/cgroup": "0::/pod/box"}
V1 = {"proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}


def siblings(cores):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {name.format(cpu): f"{cpu % cores},{cpu % cores + cores}" for cpu in range(2 * cores)}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (siblings(4), 8),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "600000 100000", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "150000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 8),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "500000"}, 5),
    ],
)
def test_cores_follow_affinity_topology_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    write_files(tmp_path, files)
    assert machine.usable_cores(tmp_path) == cores


def test_siblings_count_once_on_a_large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(24)), raising=False)
    write_files(tmp_path, siblings(12))
    assert machine.usable_cores(tmp_path) == 12


def test_ranks_get_whole_cores_of_one_numa_node(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    write_files(tmp_path, siblings(4) | {f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}": "" for cpu in range(8)})
    assert [machine.cpus_of_rank(rank, 2, tmp_path) for rank in range(2)] == [[0, 4, 2, 6], [1, 5, 3, 7]]
    assert sorted(machine.cpus_of_rank(4, 5, tmp_path)) == list(range(8))


@pytest.mark.parametrize(("setting", "ranks", "threads"), [("", 1, 7), (" ", 2, 3), ("", 9, 1), (" 5\r", 2, 5)])
def test_ranks_share_the_cores_unless_threads_are_set(monkeypatch, setting, ranks, threads):
    monkeypatch.setattr(machine, "usable_cores", lambda: 7)
    monkeypatch.setenv("LIGHTSHARD_THREADS", setting)
    assert default_threads(ranks) == threads


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_number_of_threads_is_named(monkeypatch, setting):
    monkeypatch.setenv("LIGHTSHARD_THREADS", setting)
    with pytest.raises(LoadError, match=r"LIGHTSHARD_THREADS.*whole number"):
        default_threads(1)


def test_a_lower_level_can_be_forced(monkeypatch):
    monkeypatch.setenv("LIGHTSHARD_CPU_LEVEL", " Portable ")
    assert available_levels() == ["portable"]
    monkeypatch.setenv("LIGHTSHARD_CPU_LEVEL", "sse9")
    with pytest.raises(LoadError, match=r"LIGHTSHARD_CPU_LEVEL.*one of.*portable"):
        available_levels()


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_a_build_without_a_compiler_says_what_to_install(tmp_path):
    command = ["cmake", "-S", Path(__file__).parents[4] / "backends/csrc", "-B", tmp_path]
    result = subprocess.run(command, env=os.environ | {"CXX": str(tmp_path / "absent")}, capture_output=True, text=True)
    assert result.returncode != 0
    assert "apt install g++" in result.stderr
