"""Lightshard beside any OpenAI-style servers, over HTTP on the same cores, and its ratio to the fastest."""

import argparse
import shlex
import subprocess
from pathlib import Path
from statistics import median

from benchmarks.chart import draw_comparisons
from benchmarks.machine import Machine, ModelCost
from benchmarks.peers import Comparison, Peer, compare
from benchmarks.rounds import table
from benchmarks.servers import OURS
from benchmarks.workloads import WORKLOADS, Prompts
from tgi_backends.common.errors import LoadError
from tgi_backends.hub.locate import locate_model
from tgi_backends.ops.cpu import default_threads

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def parse_arguments() -> tuple[argparse.Namespace, list[Peer]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help=f"what Lightshard serves; by default each --gguf, or else {DEFAULT_MODEL}")
    add("--gguf", type=Path, action="append", default=[], help="the peers' weights; repeat for more rows")
    add(
        "--peer",
        nargs=2,
        metavar=("NAME", "COMMAND"),
        action="append",
        default=[],
        help="a server to start on 127.0.0.1, as 'PROGRAM -m {gguf} --port {port}', or 'batch,prefix: PROGRAM ...' "
        "for those workloads only; repeat, and of several with one name the fastest counts",
    )
    add("--llama-server", type=Path, help="llama.cpp's program, as a further peer")
    add("--peer-args", action="append", help="its flags, as --peer-args='...' or --peer-args='batch,prefix: ...'")
    add("--url", action="append", default=[], help="a running server of the same model, as a further peer")
    add("--workload", action="append", type=str.lower, choices=WORKLOADS, help="by default all")
    add("--rounds", type=int, default=3)
    add("--chart", type=Path, help="where to draw the results, as .svg or .png")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for path in filter(None, [arguments.llama_server, *arguments.gguf]):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    try:
        peers = [Peer.parse(*pair) for pair in arguments.peer]
        if arguments.llama_server:
            program = f"{shlex.quote(str(arguments.llama_server))} --model {{gguf}} --host 127.0.0.1 --port {{port}}"
            settings = arguments.peer_args or [f"-t {default_threads()} -np 16 -c 32768 -kvu"]
            peers += (Peer.parse("llama.cpp", flags, program) for flags in settings)
    except ValueError as error:
        parser.error(str(error))
    if not arguments.gguf and any("{gguf}" in str(peer.command) for peer in peers):
        parser.error("name the peers' weights with --gguf")
    return arguments, peers + [Peer(url) for url in arguments.url]


def main() -> None:
    arguments, peers = parse_arguments()
    machine = Machine()
    workloads = [WORKLOADS[name] for name in dict.fromkeys(arguments.workload or WORKLOADS)]
    names = list(dict.fromkeys(peer.name for peer in peers))
    comparisons: list[Comparison] = []
    speeds: list[list[str]] = []
    footprints: list[list[object]] = []
    for gguf in arguments.gguf or [None]:
        model = locate_model(str(arguments.model or gguf or DEFAULT_MODEL), report=print)
        label = gguf.stem if gguf else Path(arguments.model or DEFAULT_MODEL).name
        prompts, cost = Prompts(model), ModelCost.of(model)
        results = [compare(label, model, gguf, peers, prompts, workload, arguments.rounds) for workload in workloads]
        speeds += (_speed_row(one, names, machine.share_used(cost, one.ours)) for one in results)
        footprints += filter(None, (_footprint_row(results, name) for name in [OURS, *names]))
        comparisons += results

    print(f"\n{machine.describe()}")
    if arguments.llama_server:
        print(f"llama.cpp {_version(arguments.llama_server)}")
    for peer in (peer for peer in peers if peer.command):
        print(f"{peer.name}, for {', '.join(peer.workloads)}: {peer.command}")
    ends = ["Ratio to the best", "Our share of the limit", "First token, ms"]
    print(f"\n{table(['Weights', 'Workload', 'Ours, tokens/s', *names, *ends], speeds)}")
    peaks = [f"Peak in `{workload.name}`, MiB" for workload in workloads]
    print(table(["Weights", "Server", "Start-up, s", *peaks], footprints))
    for one in comparisons:
        for name, reason in one.failures.items():
            print(f"{name} was left out of `{one.ours.workload.name}` on {one.weights}: {reason}")
    if arguments.chart:
        draw_comparisons(comparisons, names, arguments.chart)


def _speed_row(one: Comparison, names: list[str], share: str) -> list[str]:
    rates = (f"{run.rate:.1f}" if run else "" for run in (one.ours, *map(one.peers.get, names)))
    ratio, first_token = "", f"{one.ours.first_token_ms:.0f}"
    if one.best:
        ratio = f"**{one.ratio:.2f}x** {one.best}"
        first_token += f" (peer {one.peers[one.best].first_token_ms:.0f})"
    return [one.weights, f"`{one.ours.workload.name}`", *rates, ratio, share, first_token]


def _footprint_row(results: list[Comparison], name: str) -> list[object] | None:
    footprints = [one.footprints.get(name) for one in results]
    if not any(footprints):
        return None
    seconds = median(footprint[0] for footprint in footprints if footprint)
    peaks = (footprint[1] >> 20 if footprint else "" for footprint in footprints)
    return [results[0].weights, name, f"{seconds:.1f}", *peaks]


def _version(program: Path) -> str:
    result = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    return next((line for line in (result.stdout + result.stderr).splitlines() if "version" in line), "of no version")


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        raise SystemExit(str(error)) from None
