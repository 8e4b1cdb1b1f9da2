"""The three programs' own code, without a GPU."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu.bare_tree import ROOT

pytest.importorskip("triton")


def run(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_bench_at_toy_sizes():
    done = run("-m", "benchmarks.gpu.bench", "--toy")
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^(transformers|reference) ", done.stdout, re.M) == ["transformers", "reference"] * 2
    assert len(re.findall(r"^  steady arrivals: requests/s +[\d.]+$", done.stdout, re.M)) == 5
    assert len(re.findall(r"^prompt attention, \d+ rows( +[\d.]+){3}$", done.stdout, re.M)) == 2


def test_check_at_toy_sizes(tmp_path):
    report = tmp_path / "report.txt"
    done = run("-m", "tests.gpu.check", "--toy", "--only", "small shapes", "-k", "take_rows", "--report", report)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^passed +kernels at small shapes .* 2 passed", done.stdout, re.M)
    assert report.read_text() == done.stdout


def test_without_a_gpu_the_remedy_is_named():
    done = run("-m", "tests.gpu.check")
    assert done.returncode == 1
    assert done.stderr.startswith("No CUDA GPU is visible")


def test_the_stub_driver_refuses_what_a_real_one_would():
    done = run("-m", "tests.gpu.bad_launches")
    assert done.stdout.splitlines() == [
        "fine: 1 launched",
        "grid: Triton Error [CUDA]: the grid is too large",
        "host tensor: _copy was given a tensor in the host's memory",
        "shared memory: out of resource: shared memory",
        "parameters: The launcher passes parameters of [64, 32, 64, 64] bits, and the kernel takes [64, 64, 64, 64]",
    ], done.stderr


@pytest.mark.slow
def test_nothing_is_compiled_after_warm_up():
    done = run("-m", "tests.gpu.late_compiles")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
