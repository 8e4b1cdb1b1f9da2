import re
import socket
import subprocess
import sys

import pytest

from tests.launcher.running import LLAMA, Launcher
from tgi_adapter.benchmark.runs import Run, decode_seconds
from tgi_adapter.benchmark.tables import latency_table, throughput_table


@pytest.fixture(scope="module")
def server():
    with Launcher(LLAMA, "--max-total-tokens", "200").wait_until_healthy() as launcher:
        yield launcher


def benchmark(tmp, *flags, **environ):
    command = [sys.executable, "-c", "from tgi_adapter.benchmark.cli import main; main()", *flags]
    return subprocess.run(command, env={"TMPDIR": str(tmp), **environ}, capture_output=True, text=True, timeout=120)


def test_tgis_flags_give_a_progress_bar_and_a_row_for_each_batch_size(server):
    flags = (
        "-t org/model --revision main -b 1 -b 3 -s 20 -d 5 -w 1 --temperature 0.7 --top-k 9 --top-p 0.9 --typical-p 0.9"
    )
    flags += " --repetition-penalty 1.1 --frequency-penalty 0.1 --watermark --do-sample --top-n-tokens 2"
    result = benchmark(server.tmp, *flags.split(), RUNS="2", TOP_K="")
    assert result.returncode == 0, result.stderr
    assert "6/6" in result.stderr
    rows = re.findall(r"^\| ([A-Z][\w ()]+?) +\| (\d+) +\| [\d.]+ (ms|tokens/secs)", result.stdout, re.M)
    steps = [("Prefill", "ms"), ("Decode (token)", "ms"), ("Decode (total)", "ms")]
    steps += [("Prefill", "tokens/secs"), ("Decode", "tokens/secs")]
    assert rows == [(step, size, unit) for step, unit in steps for size in "13"]
    assert server.generate("Still here", max_new_tokens=2)["details"]["generated_tokens"] == 2


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["-m", "/nowhere"], "No shard answers at /nowhere. Run this as the server's user, and leave out -m"),
        (["-s", "300"], "The shard refused a request"),
        (["-d", "300"], "Lower --sequence-length or --decode-length"),
        (["--top-p", "7"], "top_p"),
        (["-b", "0"], "--batch-size"),
    ],
)
def test_bad_input_gets_one_message(server, flags, told):
    result = benchmark(server.tmp, *flags)
    assert result.returncode
    assert told in result.stderr
    assert "Traceback" not in result.stderr


def test_the_socket_of_a_killed_server_is_passed_over(server):
    (server.tmp / "lightshard-killed").mkdir()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(server.tmp / "lightshard-killed/shard-0"))
    result = benchmark(server.tmp, "-b", "1", "-r", "1")
    assert result.returncode == 0, result.stderr


def test_without_the_prefix_cache_only_a_batch_of_one_is_timed():
    with Launcher(LLAMA, "--max-total-tokens", "200", environ={"PREFIX_CACHING": "0"}).wait_until_healthy() as uncached:
        result = benchmark(uncached.tmp, "-b", "1", "-b", "8", "-s", "150", "-r", "1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "at batch size 8, since the prompts did not stay in the prefix cache" in result.stderr


def test_decode_time_covers_sequences_that_take_turns():
    """Each step takes a second, and each sequence decodes for 100 after its first token."""
    assert decode_seconds([1, 1, 1], 101, 100) == decode_seconds([1, 2, 2], 102, 100) == 100
    assert decode_seconds([1, 1, 102], 202, 100) == pytest.approx(200, abs=1)


def test_the_figures():
    results = {4: [Run(100, 10, 0.5, 0.2), Run(100, 10, 1.0, 0.4)]}
    assert [row[:5] for row in latency_table(results)[1:]] == [
        ["Prefill", "4", "750.00 ms", "500.00 ms", "1000.00 ms"],
        ["Decode (token)", "4", "30.00 ms", "20.00 ms", "40.00 ms"],
        ["Decode (total)", "4", "300.00 ms", "200.00 ms", "400.00 ms"],
    ]
    assert [row[2] for row in throughput_table(results)[1:]] == ["600.00 tokens/secs", "150.00 tokens/secs"]
