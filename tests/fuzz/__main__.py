"""Fuzzes the parsers, each in a process of its own: guided by coverage if atheris is installed, and else at random."""

import argparse
import gc
import importlib
import importlib.util
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import types
from pathlib import Path

from loguru import logger

from tests.fuzz.damage import Dice
from tests.fuzz.targets import TARGETS

INPUT_BYTES = 96
CASE_SECONDS = 20
CASE_KILOBYTES = 500_000


class Stuck(BaseException):
    pass


def give_up(*_):
    raise Stuck


def fuzz(target, seconds, folder):
    """Goes on after a finding, and shows each place that fails once."""
    deadline, found, runs = time.monotonic() + seconds, set(), 0
    signal.signal(signal.SIGVTALRM, give_up)

    def run(data):
        nonlocal runs
        runs += 1
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        signal.setitimer(signal.ITIMER_VIRTUAL, CASE_SECONDS)
        try:
            target(Dice(data), folder)
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < CASE_KILOBYTES, "too much memory"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame[0]]
            if (place := (type(error), *ours[-1][:2])) not in found:
                found.add(place)
                print(f"{target.__name__} --replay {data.hex()}: {error!r:.200}", *traceback.format_list(ours[-2:]))
        if time.monotonic() > deadline:
            print(f"{target.__name__}: {runs} inputs, {len(found)} findings", flush=True)
            folder.rmdir()
            os._exit(bool(found))  # libFuzzer never returns

    if importlib.util.find_spec("atheris"):
        atheris = importlib.import_module("atheris")
        # Its import hook does not see the modules of an editable install.
        for each in gc.get_objects():
            if type(each) is types.FunctionType and each.__globals__.get("__name__", "").startswith("tgi_"):
                atheris.instrument_func(each)
        # From short inputs, it would take long to reach the later choices.
        atheris.Setup(
            [sys.argv[0], f"-max_len={INPUT_BYTES}", "-len_control=0", "-verbosity=0", "-report_slow_units=9999"], run
        )
        atheris.Fuzz()
    while True:
        run(random.randbytes(INPUT_BYTES))


parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", help="default: all")
parser.add_argument("--seconds", type=int, default=60, help="for each target")
parser.add_argument("--replay", type=bytes.fromhex, metavar="HEX", help="run one input that was reported")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - TARGETS.keys():
    parser.error(f"{', '.join(unknown)} is not one of {', '.join(TARGETS)}")
logger.remove()
if len(arguments.targets) != 1:
    command = [sys.executable, "-m", "tests.fuzz", f"--seconds={arguments.seconds}"]
    statuses = [subprocess.call([*command, name]) for name in arguments.targets or TARGETS]
    sys.exit(any(statuses))
if arguments.replay:
    with tempfile.TemporaryDirectory() as name:
        TARGETS[arguments.targets[0]](Dice(arguments.replay), Path(name))
else:
    fuzz(TARGETS[arguments.targets[0]], arguments.seconds, Path(tempfile.mkdtemp()))
