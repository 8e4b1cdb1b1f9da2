"""The folder of links that stands in for a read-only cache."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.launcher.running import LLAMA, Launcher, wait_for

LOCATE = """
import sys
from tgi_backends.hub.locate import locate_model
print(locate_model("org/model", cache_dir=sys.argv[1], weights_override=sys.argv[2]), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cache(tmp_path):
    repository = tmp_path / "cache/models--org--model"
    shutil.copytree(LLAMA, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    (repository / "overrides").touch()  # in the way even of root
    (tmp_path / "weights").mkdir()
    shutil.copyfile(LLAMA / "model.safetensors", tmp_path / "weights/model.safetensors")
    return tmp_path / "cache", tmp_path / "weights"


@pytest.mark.parametrize("killed", [False, True])
def test_it_lasts_as_long_as_its_process(cache, tmp_path, killed):
    (temporary := tmp_path / "a $b 'c").mkdir()
    command, pipe, environ = [sys.executable, "-c", LOCATE, *cache], subprocess.PIPE, {"TMPDIR": str(temporary)}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | environ, process_group=0) as process:
        assert process.stdout.readline().startswith(bytes(temporary))
        assert len(list(temporary.glob("*/model.safetensors"))) == 1
        if killed:
            os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: not list(temporary.iterdir()), "the folder to go", 30)
    assert (cache[1] / "model.safetensors").is_file()


def test_under_the_launcher_it_outlasts_the_download_but_not_the_launcher(cache):
    with Launcher("org/model", "--huggingface-hub-cache", cache[0], "--weights-cache-override", cache[1]) as launcher:
        launcher.wait_for_log("Starting org/model")
        assert len(list(launcher.tmp.glob("*/*/model.safetensors"))) == 1
        launcher.process.kill()
        wait_for(lambda: not list(launcher.tmp.glob("lightshard*")), "the folder to go", 60)
