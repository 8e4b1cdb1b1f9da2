"""Prove the CUDA path on a GPU and time it, from a source tree with nothing built or installed and no network.

Exits with 0 if all that could run passed, 1 if a check failed, hung or found no time, and 3 if only a speed target was
missed on an H100.
"""

import argparse
import json
import math
import os
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.gpu import targets
from benchmarks.gpu.bare_tree import ROOT, missing_packages, prepare, unpack_wheels
from tests.gpu.supervisor import ALONE, PASSED, SKIPPED, Check, supervise

# Seconds. The deadline leaves a little of nine minutes for stopping.
_DEADLINE, _TEST_LIMIT, _SPEED_LIMIT = 525, 180, 150
_SHARE_OF_MEMORY = 0.9  # an engine will not start on a GPU that is nearly full
_TOY_SLOWDOWN = 5  # the interpreter on a few busy cores
_KERNEL_TESTS = "tests/backends/ops/triton"
# The other conftest files need the server's packages or the C++ kernels.
_PYTEST = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-p", "tests.gpu.share"]
_PYTEST += ["-p", f"{_KERNEL_TESTS.replace('/', '.')}.conftest", "-o", "addopts=--import-mode=importlib"]
_PYTEST += ["-q", "-rfEs", "--tb=short", "--disable-warnings"]
_MOST_LINES_SHOWN = 60
_MISSED_TARGET = 3


def list_checks(folder, toy, keyword):
    """Most important first. Compiling takes most of a test's time, so tests run side by side.

    Timing runs alone, and last, when the tests have compiled its kernels.
    """

    def tests(name, target, *options, shares=1, gigabytes=1.5, skip="", tuning="off"):
        shares = 1 if toy else shares
        command = [*_PYTEST, target if "/" in target else f"tests/gpu/{target}", *options, "-k", keyword, "--share"]
        # Kernels that were timed beside other processes must not be kept for the speed checks.
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "KERNEL_TUNING": tuning}
        for index in range(shares):
            label = f"{name} ({index + 1} of {shares})" if shares > 1 else name
            yield Check(label, [*command, str(index), str(shares)], _TEST_LIMIT, gigabytes, environment, skip)

    def speed(weights):
        command = [sys.executable, "-m", "benchmarks.gpu.speed", weights, "--json", folder / f"{weights}.json"]
        return [] if keyword else [Check(f"speed, {weights} weights", command + ["--toy"] * toy, _SPEED_LIMIT, ALONE)]

    missing = ", ".join(missing_packages())
    no_server = missing and f"The server needs {missing}. Bring wheels of them and of what they need, and add --wheels."
    checks = [
        *tests("fixtures in 16 bits", "test_fixtures.py::test_in_16_bits", shares=8),
        *tests("the server over HTTP", "test_server.py", skip=no_server, tuning="on"),
        *tests("graphs against eager steps", "test_engine.py::test_graphs", shares=2, gigabytes=10),
        *tests("int8, 4-bit and FP8 models", "test_engine.py::test_quantised_weights", shares=3, gigabytes=7),
        *tests("sampling", "test_engine.py::test_sampling_equals_the_reference_and_never_waits_for_the_gpu"),
        *tests("T5", "test_encoder.py", shares=2),
        *tests("two GPUs", "test_engine.py::test_two_ranks_with_collectives_in_their_graphs"),
        *tests("every candidate at real shapes", "test_real_shapes.py", shares=6, gigabytes=7),
        *tests("fixtures in float32", "test_fixtures.py::test_in_float32", shares=4),
        *tests("kernels at small shapes", _KERNEL_TESTS, "-m", "not slow", shares=10, tuning="on"),
        *(check for weights in targets.WEIGHTS for check in speed(weights)),
    ]
    return [check._replace(limit=check.limit * _TOY_SLOWDOWN) if toy else check for check in checks]


def describe(result):
    """A line for each result, and below it the figures, the reasons for skipping, or the output of a failure."""
    lines = result.output.strip().splitlines()
    heading = f"{result.outcome:<10}{result.check.name:<44}{result.seconds:>5.0f} s"
    if result.outcome in (PASSED, SKIPPED) and not result.check.skip:
        heading += "".join(f"   {counts}" for counts in re.findall(r"^(\d+ \w+.*) in [\d.]+s", result.output, re.M))
        lines = re.findall(r"^(?:  \S.*\d$|SKIPPED .*)", result.output, re.M)
    return heading, lines


def summarise(results, folder, judge_targets):
    """The text and the exit code."""
    figures = {path.stem: json.loads(path.read_text() or "{}") for path in folder.glob("*.json")}
    table, missed = targets.compare(figures)
    counts = Counter(result.outcome for result in results)
    lines = [f"\n{table}\n", *(describe(result)[0] for result in results if result.outcome != PASSED)]
    lines.append(", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + ".")
    if counts.keys() - {SKIPPED} != {PASSED}:
        return "\n".join(lines), 1
    return "\n".join(lines), _MISSED_TARGET if missed and judge_targets else 0


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="try this program on the CPU, with tiny shapes")
    parser.add_argument("--only", default="", help="run the checks whose name holds this text")
    parser.add_argument("-k", default="", help="run the tests that match, as in pytest, and time nothing")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, for packages that this Python lacks")
    parser.add_argument("--deadline", type=float, help=f"seconds for everything (default: {_DEADLINE})")
    folder = Path(os.environ.get("OUT") or ROOT / "build")
    parser.add_argument("--report", type=Path, default=folder / "gpu-check.txt", help="default: %(default)s")
    return parser.parse_args()


def main():
    started, arguments = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the checks' processes are stopped too
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.wheels:
            unpack_wheels(arguments.wheels, folder / "packages")
        prepare(arguments.toy)
        checks = list_checks(folder, arguments.toy, arguments.k)
        if not (chosen := [check for check in checks if arguments.only.lower() in check.name.lower()]):
            sys.exit(f"No check's name holds {arguments.only!r}. They are: {'; '.join(one.name for one in checks)}.")
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        with arguments.report.open("w") as report:
            os.chdir(ROOT)
            deadline = started + (arguments.deadline or _DEADLINE * (_TOY_SLOWDOWN if arguments.toy else 1))
            return run(chosen, deadline, folder, report, arguments.toy)


def run(checks, deadline, folder, report, toy):
    import torch

    from benchmarks.gpu.timing import describe_device

    def say(heading, lines=()):
        """The report gets every line, and the terminal the last ones."""
        print(heading, *lines, sep="\n", file=report, flush=True)
        print(heading, *lines[-_MOST_LINES_SHOWN:], sep="\n", flush=True)

    device = describe_device(torch.device("cpu" if toy else "cuda:0"))[0]
    gigabytes = math.inf if toy else _SHARE_OF_MEMORY * torch.cuda.get_device_properties(0).total_memory / 1e9
    say(f"{device}. The report is {report.name}.")
    results = []
    for result in supervise(checks, deadline - time.monotonic(), len(os.sched_getaffinity(0)), gigabytes):
        results.append(result)
        say(*describe(result))
    summary, code = summarise(results, folder, judge_targets="H100" in device)
    say(summary)
    return code


if __name__ == "__main__":
    sys.exit(main())
