"""The scripts of the image and of CI, over stand-ins for torch and for the programs that they call."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("for_gpus", [[], ["triton/a.py", "triton-3.dist-info/RECORD", "nvidia/lib/libcufft.so"]])
def test_a_cpu_or_cuda_build_of_torch_is_trimmed_and_sees_no_gpu(tmp_path, for_gpus):
    kept, unwanted = ["torchvision/__init__.py", "torch/lib/libtorch_cpu.so"], ["torch/include/a.h", *for_gpus]
    for name in kept + unwanted:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    # With -S, the real torch is out of reach.
    subprocess.run([sys.executable, "-S", ROOT / "deploy/trim_torch.py"], env={"PYTHONPATH": str(tmp_path)}, check=True)
    assert [name for name in kept + unwanted if (tmp_path / name).exists()] == kept
    show = f"import os, site; site.addsitedir({str(tmp_path)!r}); print(os.environ['CUDA_VISIBLE_DEVICES'])"
    assert subprocess.check_output([sys.executable, "-c", show], env={"CUDA_VISIBLE_DEVICES": "0"}) == b"\n"


@pytest.mark.parametrize(
    ("changed", "line"),
    [
        ({}, "make test-containers"),
        ({"docker": "exit 1"}, "Skipped make test-containers: no Docker engine answers."),
        ({"id": "echo 1000"}, "Skipped make test-containers: debootstrap needs root."),
        ({"docker-compose": "echo 1.29.2"}, "Skipped make test-containers: it needs docker-compose 2 or later."),
        ({"docker-compose": "exit 127"}, "Skipped make test-containers: it needs docker-compose 2 or later."),
    ],
)
def test_ci_says_why_it_skips_the_containers(tmp_path, changed, line):
    programs = {"make": "echo make $*", "id": "echo 0", "docker-compose": "echo 2.40.0"}
    for name, script in (dict.fromkeys(["docker", "dpkg", "micromamba"], "") | programs | changed).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    output = subprocess.check_output(tmp_path / ".ci/run", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    assert [each for each in output.splitlines() if "test-containers" in each] == [line]
