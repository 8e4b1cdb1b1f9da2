"""Compile the kernels for each GPU without having one, launch them on a stub driver, and print what each needs."""

import argparse
import multiprocessing
import os
import re
import sys
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import NamedTuple

os.environ.pop("TRITON_INTERPRET", None)  # which Triton reads when it is imported

import torch

from benchmarks.gpu.absent_gpu import GPUS
from benchmarks.gpu.candidates import with_each_candidate
from benchmarks.gpu.shapes import MODELS, Shape
from benchmarks.gpu.stub_driver import StubDriver
from benchmarks.gpu.workloads import Sizes, Workloads
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.triton import TritonOps, fp8

_META = torch.device("meta")
_FIRST_WITH_BFLOAT16 = 80
# Everything on every GPU would take too long. These two differ the most, so they get every workload.
_IN_FULL = (90, 75)
# The others get the 8B model's kernels that need the most shared memory or have code for one GPU.
_SAMPLE = re.compile(r"gate and up|mixed attention|prompt attention with|(Q4_K|FP8_G128) down|experts")


class Job(NamedTuple):
    capability: int
    shape: Shape
    workload: str


def list_jobs(capabilities: list[int], only: str, everything: bool) -> list[Job]:
    jobs = []
    for capability in capabilities:
        in_full = everything or capability in _IN_FULL
        for shape in MODELS if in_full else MODELS[:1]:
            if capability < _FIRST_WITH_BFLOAT16:
                shape = replace(shape, dtype=torch.float16)
            names = Workloads(ReferenceOps(_META, shape.dtype), shape, Sizes()).all()
            chosen = [name for name in names if only in name and (in_full or _SAMPLE.match(name))]
            jobs += [Job(capability, shape, name) for name in chosen]
    return jobs


def in_rotation(jobs: list[Job]) -> list[Job]:
    """Each workload once. Those that differ only in size share kernels, so they stay together on one GPU."""
    kinds: dict[tuple[str, str], dict[int, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        kinds[job.shape.name, job.workload.partition(",")[0]][job.capability].append(job)
    chosen = []
    for turn, ((_, name), by_gpu) in enumerate(kinds.items()):
        # Older GPUs lack the kernels for FP8 weights.
        first = fp8.FIRST_CAPABILITY if name.startswith("FP8") else 0
        gpus = [capability for capability in by_gpu if capability >= first] or list(by_gpu)
        chosen += by_gpu[gpus[turn % len(gpus)]]
    return chosen


@cache
def _driver(capability: int) -> StubDriver:
    return StubDriver(capability)


def launch(job: Job) -> tuple[list[str], int, bool]:
    """Run the op itself on tensors without memory, so that the launch settings are those really used.

    Gives the lines to print, the number of launches, and whether it failed.
    """
    driver = _driver(job.capability)
    driver.activate()
    driver.compiled.clear()
    label, before = f"sm_{job.capability:<4}{job.shape.name:<13}{job.workload:<50}", driver.launches
    try:
        ops = TritonOps(_META, job.shape.dtype)
        with_each_candidate(ops, Workloads(ops, job.shape, Sizes()).all()[job.workload]().run)
    except Exception as error:
        return [f"{label}FAILED: {''.join(traceback.format_exception_only(error)).strip()}"], 0, True
    lines = [f"{label}{kernel:<22}{a:>9}{b:>9}{c:>9}" for kernel, a, b, c in driver.compiled]
    return lines, driver.launches - before, False


def launch_all(jobs: list[Job]) -> list[tuple[list[str], int, bool]]:
    return list(map(launch, jobs))


def related(jobs: list[Job]) -> list[list[Job]]:
    """Workloads that share kernels go to one process, so that no two compile the same at once."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.capability, "attention" in job.workload].append(job)
    return sorted(groups.values(), key=len, reverse=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", type=int, nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--only", default="", help="compile the workloads whose name holds this text")
    parser.add_argument("--all", action="store_true", help="every workload on every GPU")
    parser.add_argument("--rotate", action="store_true", help="every workload on one GPU, taking the GPUs in turn")
    arguments = parser.parse_args()
    jobs = list_jobs(arguments.capabilities, arguments.only, arguments.all or arguments.rotate)
    if not (jobs := in_rotation(jobs) if arguments.rotate else jobs):
        parser.error(f"no workload's name holds {arguments.only!r}. Shorten it, or add --all.")

    print(f"{'':<70}{'kernel':<22}{'registers':>9}{'spilled':>9}{'shared':>9}")
    launches = failures = 0
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        for lines, count, failed in chain.from_iterable(pool.map(launch_all, related(jobs))):
            for line in lines:
                print(line, flush=True)
            launches, failures = launches + count, failures + failed
    print(f"{len(jobs)} workloads made {launches} launches, and {failures or 'none'} failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
