"""Other OpenAI-style servers, and one workload run on all of them and on ours."""

import math
import shlex
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.load import Run, run_workload
from benchmarks.rounds import alternate
from benchmarks.servers import Server, lightshard, serve
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, Workload

_FAILURES = (SystemExit, OSError, aiohttp.ClientError)


@dataclass(frozen=True)
class Peer:
    name: str
    command: str | None = None  # with {gguf} and {port}; None if the name is the URL of a running server
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    @classmethod
    def parse(cls, name: str, text: str, program: str = "") -> "Peer":
        """`text` is what follows `program` in the command, after an optional list such as `batch,prefix:`."""
        names, colon, rest = text.partition(":")
        workloads = tuple(word.strip().lower() for word in names.split(","))
        if not colon or not all(word.isalpha() for word in workloads):
            workloads, rest = tuple(WORKLOADS), text
        if not set(workloads) <= set(WORKLOADS):
            raise ValueError(f"before the colon, name some of {', '.join(WORKLOADS)}, not {names!r}")
        command = f"{program} {rest.strip()}".strip()
        if not any("{port}" in word for word in shlex.split(command)):
            raise ValueError(f"the command of {name} must say where to listen, with {{port}}")
        return cls(name.strip(), command, workloads)

    def start(self, gguf: Path | None) -> AbstractContextManager[Server]:
        if self.command is None:
            return nullcontext(Server(self.name, self.name))
        return serve(self.name, [word.replace("{gguf}", str(gguf)) for word in shlex.split(self.command)])


@dataclass
class Comparison:
    """Median runs of one workload. Of several peers with one name, the fastest counts."""

    weights: str
    ours: Run
    peers: dict[str, Run] = field(default_factory=dict)
    footprints: dict[str, tuple[float, int]] = field(default_factory=dict)  # seconds to start, and peak bytes
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def best(self) -> str:
        return max(self.peers, key=lambda name: self.peers[name].rate, default="")

    @property
    def ratio(self) -> float:
        return self.ours.rate / self.peers[self.best].rate


def compare(
    weights: str, model: Path, gguf: Path | None, peers: list[Peer], prompts: Prompts, workload: Workload, rounds: int
) -> Comparison:
    """Servers run for this workload only, so that all fit in memory. A peer that cannot answer is left out."""
    failures: dict[str, str] = {}
    lost: set[Server] = set()

    def leave_out(name: str, error: BaseException) -> None:
        print(f"Leaving out {name}. {error}", file=sys.stderr)
        failures[name] = (str(error).strip() or repr(error)).splitlines()[-1]

    def run(server: Server, workload: Workload) -> Run:
        if server not in lost:
            try:
                return run_workload(server.url, workload, prompts.of(workload))
            except _FAILURES as error:
                if server is ours:
                    raise
                leave_out(server.name, error)
                lost.add(server)
        return Run(workload, seconds=math.inf)

    with ExitStack() as stack:
        ours = stack.enter_context(lightshard(model))
        servers = [ours]
        for peer in (peer for peer in peers if workload.name in peer.workloads):
            try:
                servers.append(stack.enter_context(peer.start(gguf)))
            except _FAILURES as error:
                leave_out(peer.name, error)
        for server in servers:
            run(server, WARM_UP)
        print(weights, *(server.name for server in servers), sep=", ", file=sys.stderr)
        medians = alternate([partial(run, server, workload) for server in servers], rounds)
        comparison = Comparison(weights, medians[0], failures=failures)
        finished = (pair for pair in zip(servers, medians, strict=True) if pair[0] not in lost)
        for server, median in sorted(finished, key=lambda pair: pair[1].rate):
            if server is not ours:
                comparison.peers[server.name] = median
            if server.start_seconds:
                comparison.footprints[server.name] = server.start_seconds, server.peak_bytes()
    return comparison
