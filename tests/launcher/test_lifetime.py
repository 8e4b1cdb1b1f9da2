"""The launcher as a process: what it starts, and that all of it ends however the launcher does."""

import json
import signal
import stat
import subprocess
import sys
from pathlib import Path

import httpx

from tests.launcher.running import LLAMA, Launcher, wait_for
from tests.support.fixtures import FIXTURES, cases

BAICHUAN = FIXTURES / "baichuan-13b"
LIGHTLLM_FLAGS = [
    *("--num-shard", 2, "--trust-remote-code", "--dtype", "float32"),
    *("--max-input-length", 1024, "--max-total-tokens", 2048, "--max-batch-total-tokens", 10000),
]


def test_two_sharded_launchers_serve_side_by_side_and_leave_nothing_when_killed():
    with (
        Launcher(BAICHUAN, *LIGHTLLM_FLAGS, "--mode", "") as first,
        Launcher(BAICHUAN, *LIGHTLLM_FLAGS, "--max-restarts", 0) as second,
    ):
        for launcher in (first, second):
            launcher.wait_for_log("Ready at").assert_answers(cases(BAICHUAN)[0])
            assert [stat.S_IMODE(path.stat().st_mode) for path in launcher.sockets()] == [0o600, 0o600]
            assert "rank 1: Shard ready" in launcher.log
            assert stat.S_IMODE(launcher.sockets()[0].parent.stat().st_mode) == 0o700
            files = Path(f"/proc/{launcher.rank(1).pid}/fd").iterdir()
            shared = [path for path in files if "memfd:lightshard" in str(path.readlink())]
            assert {stat.S_IMODE(path.stat().st_mode) for path in shared} == {0o600}
        assert first.sockets()[0].parent.name != second.sockets()[0].parent.name

        first.rank(1).suspend()
        first.process.kill()
        wait_for(lambda: not first.survivors(), "the orphans to leave", 60)
        assert list(first.tmp.iterdir()) == []

        second.assert_answers(cases(BAICHUAN)[1])
        second.rank(1).kill()
        assert second.process.wait(60) == 1
        assert "rank 1 process was killed by SIGKILL" in second.log
        assert (second.survivors(), second.sockets()) == ([], [])


def test_a_signal_lets_a_stream_finish_and_the_json_log_holds_no_secret():
    environ = {"JSON_OUTPUT": "True", "API_KEY": "key-123", "HF_TOKEN": "hf_456", "LOG_LEVEL": "debug", "QUANTIZE": ""}
    with Launcher(LLAMA, "--env", environ=environ).wait_for_log("Ready at") as launcher:
        body = {"inputs": "The ferry", "parameters": {"max_new_tokens": 1500, "ignore_eos": True}}
        url = f"{launcher.url}/generate_stream"
        assert httpx.post(url, json=body).status_code == 401
        with httpx.stream("POST", url, json=body, headers={"Authorization": "Bearer key-123"}, timeout=120) as response:
            events = (line for line in response.iter_lines() if line.startswith("data:"))
            next(events)
            launcher.process.send_signal(signal.SIGTERM)
            assert sum(1 for _ in events) == 1499
        assert launcher.process.wait(60) == 0
        assert (launcher.survivors(), launcher.sockets(), launcher.errors()) == ([], [], [])
        records = [json.loads(line) for line in launcher.log.splitlines()]
        assert {"launcher", "rank 0", "router"} <= {record["target"] for record in records}
        refused, streamed = (record for record in records if record.get("route") == "/generate_stream")
        assert (refused["status"], refused["error_code"]) == (401, "invalid_api_key")
        assert (streamed["request_id"], streamed["generated_tokens"]) == (response.headers["x-request-id"], 1500)
        assert "key-123" not in launcher.log
        assert "hf_456" not in launcher.log


def test_an_interrupt_while_loading_ends_quietly():
    with Launcher(LLAMA, "--num-shard", 2, "--kernels", "cpu", "--cuda-graphs", "1,2") as launcher:
        launcher.wait_until(lambda: launcher.note_descendants() or len(launcher.descendants) >= 4, "the children")
        assert launcher.log.count("--cuda-graphs has no effect") == 1
        launcher.process.send_signal(signal.SIGINT)
        assert launcher.process.wait(60) == 0
        assert (launcher.survivors(), launcher.sockets(), launcher.errors()) == ([], [], [])


def test_a_signal_during_the_imports_is_handled(tmp_path):
    """As a container's first process, the launcher would not even get it without a handler."""
    (tmp_path / "loguru.py").write_text("import signal; signal.raise_signal(signal.SIGTERM); raise SystemExit(9)")
    ended = subprocess.run([sys.executable, "-m", "tgi_launcher"], cwd=tmp_path, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
