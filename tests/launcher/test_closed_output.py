"""Nobody reads stdout: it is closed from the start, or its reader has gone or has fallen behind."""

import os
import re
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


FLOOD = """
import sys
from loguru import logger
{}
for number in range(25_000):
    logger.info("line {{}}", number)
logger.error("the cause")
print("logged", file=sys.stderr)
sys.exit(1)
"""


@pytest.mark.parametrize(
    "setup",
    [
        "from tgi_router.telemetry.logs import configure_logs; configure_logs('INFO')",
        "from tgi_launcher.logs import Options, configure_logs; configure_logs(Options(), {})",
    ],
    ids=["router", "launcher"],
)
def test_a_late_reader_gets_the_last_error_and_a_count_of_what_it_missed(setup):
    command = ["timeout", "60", sys.executable, "-c", FLOOD.format(setup)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "logged\n"
        log = process.stdout.read()
    dropped = sum(map(int, re.findall(r"Dropped (\d+) log lines", log)))
    assert 0 < dropped == 25_000 - len(re.findall(r"line \d+", log))
    assert "the cause" in log.splitlines()[-1]


def test_the_server_serves_and_stops_though_its_log_is_never_read():
    port = free_port()
    command = [LAUNCHER, "--model-id", LLAMA, "--dtype", "float32", "--hostname", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=inherited(os.environ)) as process:
        try:
            assert any(b"Connected" in line for line in process.stdout)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"x-request-id": "a" * 128}) as http:
                for _ in range(1000):  # several times what the pipes hold
                    assert http.get("/v1/models", timeout=60).status_code == 200
                body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
                assert http.post("/generate", json=body, timeout=60).status_code == 200
        finally:
            process.terminate()
        assert process.wait(120) == 0
