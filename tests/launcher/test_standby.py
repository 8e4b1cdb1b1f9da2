"""A lone rank that starts before the model has been checked."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launcher.running import LLAMA, Launcher
from tests.support.fixtures import cases

HOLD_THE_CHECK = """
import pathlib, sys, time
while "check" in sys.orig_argv and not pathlib.Path(__file__).with_name("go").exists():
    time.sleep(0.02)
"""


def held_at_the_check(model, folder):
    (folder / "sitecustomize.py").write_text(HOLD_THE_CHECK)
    launcher = Launcher(model, "--dtype", "float32", environ={"PYTHONPATH": str(folder)})
    return launcher.wait_until(lambda: launcher.rank(0), "the rank")


def test_it_imports_torch_during_the_check_and_leaves_quietly_if_that_fails(tmp_path):
    model = shutil.copytree(LLAMA, tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 9}))
    with held_at_the_check(model, tmp_path) as launcher:
        maps = Path(f"/proc/{launcher.rank(0).pid}/maps")
        launcher.wait_until(lambda: "libtorch" in maps.read_text(), "torch")
        (tmp_path / "go").touch()
        assert (launcher.process.wait(60), len(launcher.errors()), launcher.survivors()) == (1, 1, [])
        assert "Starting" not in launcher.log
        assert "rank 0" not in launcher.log


@pytest.mark.slow
def test_one_that_died_while_it_waited_is_replaced_without_a_fault(tmp_path):
    with held_at_the_check(LLAMA, tmp_path) as launcher:
        launcher.rank(0).kill()
        (tmp_path / "go").touch()
        launcher.wait_until_healthy().assert_answers(cases(LLAMA)[0])
        assert launcher.errors() == []


def test_the_launcher_starts_without_numpy():
    program = "import sys, tgi_launcher.command_line; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
