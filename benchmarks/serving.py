"""Lightshard beside llama.cpp, or any other OpenAI-style server, over HTTP on the same cores."""

import argparse
import shlex
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.chart import draw_ratios
from benchmarks.load import Run, run_workload
from benchmarks.machine import Machine, ModelCost
from benchmarks.rounds import alternate, table
from benchmarks.servers import Server, lightshard, llama_server
from benchmarks.workloads import WARM_UP, WORKLOADS, Prompts, Workload
from tgi_backends.common.errors import LoadError
from tgi_backends.hub.locate import locate_model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_HEADER = ["Weights", "Workload", "Ours, tokens/s", "Peer", "Ratio", "Our share of the limit", "First token, ms"]
_FOOTPRINT_HEADER = ["Weights", "Server", "Start-up, s", "Peak memory, MiB"]


class PeerSettings(NamedTuple):
    flags: str
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    @classmethod
    def parse(cls, text: str) -> "PeerSettings":
        names, colon, flags = text.partition(":")
        if not colon or names.lstrip().startswith("-"):
            return cls(text)
        workloads = tuple(name.strip().lower() for name in names.split(","))
        if not set(workloads) <= set(WORKLOADS):
            raise argparse.ArgumentTypeError(f"before the colon, name some of {', '.join(WORKLOADS)}, not {names!r}")
        return cls(flags.strip(), workloads)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help=f"what Lightshard serves; by default each --gguf, or else {DEFAULT_MODEL}")
    add("--llama-server", type=Path, help="the peer's program")
    add("--gguf", type=Path, action="append", default=[], help="the peer's weights; repeat for more rows")
    add(
        "--peer-args",
        type=PeerSettings.parse,
        action="append",
        help="its flags, as --peer-args='...' or --peer-args='batch,prefix: ...'; repeat, and the fastest counts",
    )
    add("--url", action="append", default=[], help="a running server of the same model, as a further peer")
    add("--workload", action="append", choices=WORKLOADS, help="by default all")
    add("--rounds", type=int, default=3)
    add("--chart", type=Path, help="where to draw the ratios, as .svg or .png")
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf go together")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for path in filter(None, [arguments.llama_server, *arguments.gguf]):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    machine = Machine()
    workloads = [WORKLOADS[name] for name in arguments.workload or WORKLOADS]
    peer_settings = arguments.peer_args or [PeerSettings(f"-t {machine.threads} -np 16 -c 32768 -kvu")]
    rows, footprints = [], []
    ratios: dict[str, dict[str, float]] = {}
    for gguf in arguments.gguf or [None]:
        model = locate_model(str(arguments.model or gguf or DEFAULT_MODEL), report=print)
        label = gguf.stem if gguf else Path(arguments.model or DEFAULT_MODEL).name
        with ExitStack() as stack:
            servers = [stack.enter_context(lightshard(model)), *(Server(url, url) for url in arguments.url)]
            entrants = dict.fromkeys(servers, tuple(WORKLOADS))
            for flags, names in peer_settings if gguf else ():
                entrants[stack.enter_context(llama_server(arguments.llama_server, gguf, shlex.split(flags)))] = names
            for ours, peer in _compare(entrants, Prompts(model), workloads, arguments.rounds):
                rows.append([label, *_cells(ours, peer, machine.share_used(ModelCost.of(model), ours))])
                if peer:
                    ratios.setdefault(label, {})[ours.workload.name] = ours.rate / peer.rate
            footprints += [
                [label, server.name, f"{server.start_seconds:.1f}", server.peak_bytes() >> 20]
                for server in entrants
                if server.pid
            ]

    print(f"\n{machine.describe()}")
    if arguments.llama_server:
        settings = "; ".join(f"{flags} for {', '.join(names)}" for flags, names in peer_settings)
        print(f"Peer: llama.cpp {_version(arguments.llama_server)}, with {settings}.")
    print(f"\n{table(_HEADER, rows)}\n{table(_FOOTPRINT_HEADER, footprints)}")
    if arguments.chart and ratios:
        draw_ratios(ratios, "the fastest peer" if arguments.url else "llama.cpp", arguments.chart)


def _compare(
    entrants: dict[Server, tuple[str, ...]], prompts: Prompts, workloads: list[Workload], rounds: int
) -> list[tuple[Run, Run | None]]:
    """For each workload, the first server's median run and the best median among the others that enter it."""

    def run(server: Server, workload: Workload) -> Run:
        return run_workload(server.url, workload, prompts.of(workload))

    for server in entrants:
        run(server, WARM_UP)
    medians = (
        alternate([partial(run, server, workload) for server in entrants if workload.name in entrants[server]], rounds)
        for workload in workloads
    )
    return [(ours, max(peers, key=lambda peer: peer.rate, default=None)) for ours, *peers in medians]


def _cells(ours: Run, peer: Run | None, share: str) -> list[str]:
    versus = [f"{peer.rate:.1f}", f"**{ours.rate / peer.rate:.2f}x**"] if peer else ["", ""]
    first_token = f"{ours.first_token_ms:.0f}" + (f" (peer {peer.first_token_ms:.0f})" if peer else "")
    return [f"`{ours.workload.name}`", f"{ours.rate:.1f}", *versus, share, first_token]


def _version(program: Path) -> str:
    result = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    return next((line for line in (result.stdout + result.stderr).splitlines() if "version" in line), "of no version")


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        raise SystemExit(str(error)) from None
