"""Installed outside the checkout, the package serves on its C++ kernels."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from text_generation import Client

from tests.support.fixtures import FIXTURES, cases
from tests.support.server import Server

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.slow
def test_a_wheel_built_from_the_git_url_serves(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    # The dependencies are borrowed. Path files in a borrowed folder are not read, so the checkout stays out of reach.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = run(python, "-c", "from tgi_backends.ops.cpu import _kernels; print(_kernels.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(home)

    model, case = shutil.copytree(FIXTURES / "llama3-tied", tmp_path / "model"), cases("llama3-tied")[0]
    with Server(model, "--dtype", "float32", launcher=home / "bin/text-generation-launcher") as server:
        answer = Client(server.url, timeout=120).generate(case["prompt"], max_new_tokens=len(case["generated_ids"]))
        assert answer.generated_text == case["text"]
        assert "Using the cpu" in server.log
