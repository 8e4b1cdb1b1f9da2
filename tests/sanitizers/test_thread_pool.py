"""The thread pool alone under ThreadSanitizer, which is cheap enough for every run."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "backends/csrc"
COMPILE = ["c++", "-std=c++17", "-O1", "-g1", "-pthread", "-fsanitize=thread", f"-I{CSRC}"]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_pool_has_no_race_and_runs_each_item_once(tmp_path):
    program = tmp_path / "program"
    empty = subprocess.run([*COMPILE, "-xc++", "-", "-o", program], input=b"int main() {}", check=False)
    if empty.returncode or subprocess.run([program], check=False).returncode:
        pytest.skip("ThreadSanitizer does not work on this machine")
    subprocess.run([*COMPILE, HERE / "stress_pool.cpp", CSRC / "runtime/thread_pool.cpp", "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=300, check=False)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
