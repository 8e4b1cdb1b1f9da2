"""Start-up, a rank's restart and memory, beside a bare `import torch`: `python -m benchmarks.startup MODEL [FLAGS]`."""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.rounds import table
from benchmarks.servers import Server, lightshard

_IMPORT, _READY, _RESTART = "`python -c 'import torch'`", "Launcher: until `/health`", "Killed rank: until an answer"
_SIZES = {"RSS": "Rss", "PSS": "Pss", "Anonymous": "Anonymous"}
_REQUEST = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 16}}
_FIRST_TOKEN = {"inputs": "Hello", "parameters": {"max_new_tokens": 1}}


def import_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - started


def sizes_of(pid: int) -> list[int]:
    """In KiB."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return [int(text.partition(f"\n{field}:")[2].split()[0]) for field in _SIZES.values()]


def import_sizes() -> list[int]:
    program = "import torch; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        sizes = sizes_of(process.pid)
        process.communicate(b"\n")
    return sizes


def name_of(process: psutil.Process) -> str:
    command = process.cmdline()
    if "serve" in command:
        return f"rank {process.environ()['RANK']}"
    return next(name for name in ("router", "reaper", "launcher", "") if name in " ".join(command[1:4])) or "other"


def memory(server: Server) -> dict[str, list[int]]:
    """Each process's sizes, and their sums."""
    rows = {name_of(process): sizes_of(process.pid) for process in server.processes()}
    return rows | {"**all**": list(map(sum, zip(*rows.values(), strict=True)))}


def ask(server: Server, body: object) -> None:
    httpx.post(f"{server.url}/generate", json=body, timeout=900, trust_env=False).raise_for_status()


def restart_seconds(server: Server) -> float:
    rank = next(process for process in server.processes() if name_of(process) == "rank 0")
    started = time.perf_counter()
    rank.kill()
    ask(server, _FIRST_TOKEN)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    given, flags = parser.parse_known_args()
    seconds: dict[str, list[float]] = defaultdict(list)
    bare_sizes = import_sizes()  # first, so that every round finds torch's files in the page cache
    for _ in range(given.rounds):
        seconds[_IMPORT].append(import_seconds())
        with lightshard(given.model, *flags) as server:
            seconds[_READY].append(server.start_seconds or 0)
            when_ready = memory(server)
            ask(server, _REQUEST)
            after_request = memory(server)
            seconds[_RESTART].append(restart_seconds(server))
    bare = median(seconds[_IMPORT])
    times = [
        [name, f"{median(each):.2f}", f"{min(each):.2f} to {max(each):.2f}", f"{median(each) - bare:+.2f}"]
        for name, each in seconds.items()
    ]
    print(table(["Seconds", "Median", "Range", "Over the import"], times))
    rows = {name: sizes + after_request[name] for name, sizes in when_ready.items()} | {_IMPORT: bare_sizes * 2}
    header = ["MiB, last round", *(f"{size} {when}" for when in ("when ready", "after a request") for size in _SIZES)]
    print(table(header, [[name, *(size >> 10 for size in sizes)] for name, sizes in rows.items()]))
    print("RSS counts a shared page in every process that maps it. PSS divides it among them, other programs included.")
    print("Anonymous is the part of both that no file backs, and that the system therefore cannot take back.")


if __name__ == "__main__":
    main()
