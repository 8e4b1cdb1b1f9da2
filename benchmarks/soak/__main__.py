"""Fails unless every request ends as it should, every slot comes back, and memory and open files stay flat."""

import argparse
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import httpx
import psutil

from benchmarks.servers import Server, lightshard
from benchmarks.soak.clients import Clients
from benchmarks.soak.large import PAYLOAD_LIMIT
from benchmarks.soak.trials import MODEL, Trials

_SLOTS = 2048
_PATIENCE = 600
_SPARE_BYTES = 16 << 20
_SPARE_FILES = 2  # the connection that asks for the metrics may not have closed yet


class Footprint(NamedTuple):
    resident: int
    files: int


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    for flag, default in (("--requests", 50_000), ("--clients", 256), ("--kills", 10), ("--num-shard", 2)):
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    flags = f"--dtype float32 --num-shard {options.num_shard} --max-restarts {options.kills}"
    flags += f" --max-total-tokens 256 --max-batch-total-tokens {_SLOTS} --payload-limit {PAYLOAD_LIMIT}"
    flags += f" --max-concurrent-requests {4 * options.clients}"
    trials = Trials()
    with lightshard(MODEL, *flags.split()) as server:
        clients = Clients(server.url.removeprefix("http://"), options.clients, trials)
        problems = _soak(server, clients, options.requests, options.kills, options.num_shard)
    for (kind, outcome), count in sorted(clients.outcomes.items()):
        print(f"{kind:<12}{outcome:<22}{count:>7}")
    print(*clients.complaints[:20], *problems, sep="\n")
    if clients.complaints or problems:
        sys.exit(f"FAILED: {len(clients.complaints)} wrong answers and {len(problems)} other problems")
    print(f"Passed: {clients.finished} requests and {clients.kills} kills, and all {_SLOTS} slots came back")


def _soak(server: Server, clients: Clients, requests: int, kills: int, ranks: int) -> list[str]:
    """A restart would hide a rank's leak, so the kills end early, and the last ranks are measured twice."""
    warm, killed, settled = (requests * percent // 100 for percent in (10, 50, 65))
    clients.run(range(warm))
    before = _footprints_at_rest(server)
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(clients.run, range(warm, killed))
        for kill in range(kills):
            due = warm + (killed - warm) * (kill + 1) // (kills + 1)
            while clients.finished < due and not load.done():
                time.sleep(0.01)
            _kill(server, clients, f"rank {kill % ranks}")
        load.result()
    clients.run(range(killed, settled))
    before |= {name: one for name, one in _footprints_at_rest(server).items() if name.startswith("rank")}
    clients.run(range(settled, requests))

    problems = []
    for name, after in sorted(_footprints_at_rest(server).items()):
        first = before[name]
        change = f"{first.resident >> 20} to {after.resident >> 20} MiB, {first.files} to {after.files} open files"
        print(f"{name:<12}{change}, from request {settled if name.startswith('rank') else warm} on")
        if after.resident > first.resident + _SPARE_BYTES or after.files > first.files + _SPARE_FILES:
            problems.append(f"The {name} process grew: {change}")
    return problems


def _kill(server: Server, clients: Clients, name: str) -> None:
    victim = _processes(server)[name]
    clients.kills += 1
    victim.kill()
    _wait(lambda: _processes(server).get(name, victim) != victim, f"a new {name}")
    _wait(lambda: _get(server, "/health").is_success, "/health")
    clients.recoveries += 1
    print(f"Killed {name} and saw it return, at {clients.finished} requests", flush=True)


def _footprints_at_rest(server: Server) -> dict[str, Footprint]:
    def is_empty() -> bool:
        gauges = r"(?m)^tgi_(?:kv_cache_used_tokens|batch_current_size|queue_size) (.*)"
        return list(map(float, re.findall(gauges, _get(server, "/metrics").text))) == [0] * 3

    _wait(is_empty, "every slot to come back")
    return {name: Footprint(one.memory_info().rss, one.num_fds()) for name, one in _processes(server).items()}


def _processes(server: Server) -> dict[str, psutil.Process]:
    named = {"launcher": psutil.Process(server.pid)}
    for child in named["launcher"].children():
        with suppress(psutil.Error):
            if rank := child.environ().get("RANK"):
                named[f"rank {rank}"] = child
            elif "tgi_router" in child.cmdline():
                named["router"] = child
    return named


def _get(server: Server, path: str) -> httpx.Response:
    return httpx.get(server.url + path, timeout=_PATIENCE, trust_env=False)


def _wait(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited {_PATIENCE} s for {what}")
        time.sleep(0.2)


if __name__ == "__main__":
    main()
