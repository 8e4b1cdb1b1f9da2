"""Nobody reads stdout: it is closed from the start, or its reader has gone."""

import os
import subprocess
import sys

import httpx
import pytest

from tests.launcher.running import BIN, LLAMA, wait_for
from tests.support.fixtures import cases
from tests.support.server import free_port
from tgi_launcher.commands import inherited

LAUNCHER, SERVER = BIN / "text-generation-launcher", BIN / "text-generation-server"


def start(command, closed, tmp_path):
    readable, writable = os.pipe()
    os.close(readable)
    environ = inherited(os.environ) | {"TMPDIR": str(tmp_path), "PYTHONUNBUFFERED": ""}
    shell = ["sh", "-c", 'exec "$@"' + closed * " >&-", "sh", *map(str, command)]
    process = subprocess.Popen(shell, stdout=writable, stderr=subprocess.PIPE, env=environ, text=True)
    os.close(writable)
    return process


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ([LAUNCHER, "--version"], 0),
        ([LAUNCHER], 1),
        ([SERVER, "check", LLAMA, "--kernels", "cpu"], 0),
        ([SERVER, "download-weights", LLAMA], 0),
        ([sys.executable, "-m", "tgi_router"], 1),
    ],
)
def test_commands_end_as_usual(command, status, closed, tmp_path):
    process = start(command, closed, tmp_path)
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", status)


@pytest.mark.parametrize("closed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_server_serves_and_cleans_up(closed, tmp_path):
    port, case = free_port(), cases(LLAMA)[0]
    flags = ["--model-id", LLAMA, "--dtype", "float32", "--hostname", "127.0.0.1", "--port", port]
    body = {"inputs": case["prompt"], "parameters": {"max_new_tokens": len(case["generated_ids"])}}
    process = start([LAUNCHER, *flags], closed, tmp_path)

    def answers():
        assert process.poll() is None
        try:
            return httpx.post(f"http://127.0.0.1:{port}/generate", json=body).json()["generated_text"] == case["text"]
        except httpx.TransportError:
            return False

    try:
        wait_for(answers, "an answer")
    finally:
        process.terminate()
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)
    assert list(tmp_path.glob("lightshard*")) == []
