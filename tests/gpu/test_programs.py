"""The three programs' own code, without a card."""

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
def test_bench_at_toy_sizes():
    done = run("-m", "benchmarks.gpu.bench", "--toy")
    assert done.returncode == 0, done.stderr
    assert (
        re.findall(r"^(triton|transformers|reference) ", done.stdout, re.M)
        == ["triton", "transformers", "reference"] * 2
    )
    assert len(re.findall(r"^prompt attention, \d+ rows( +[\d.]+){3}$", done.stdout, re.M)) == 2


def test_check_at_toy_sizes():
    done = run("-m", "tests.gpu.check", "--toy", "-k", "take_rows")
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(map(int, re.findall(r"(\d+) passed", done.stdout))) == 3


def test_without_a_card_the_remedy_is_named():
    done = run("-m", "tests.gpu.check")
    assert done.returncode == 1
    assert done.stderr.startswith("No CUDA card is visible")


@pytest.mark.slow
def test_compile_fails_a_kernel_that_needs_too_much_shared_memory():
    script = """
import os; os.environ.pop("TRITON_INTERPRET", None)
from benchmarks.gpu import absent_card, compile
absent_card.CARDS[86] = (72, 1024)
print(*compile.compile_for(86, "decode attention, 1 rows"))
"""
    done = run("-c", script)
    assert re.search(r"FAILED: out of resource: shared memory.*\] [1-9]$", done.stdout), done.stdout + done.stderr


@pytest.mark.slow
def test_nothing_is_compiled_after_warm_up():
    done = run("-m", "tests.gpu.late_compiles")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
