"""Builds the C++ kernels with sanitizers, beside the installed ones, and runs their tests on each build."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tgi_backends.ops.cpu import available_levels

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# The checks, and the library that Python must load before any other.
BUILDS = {"address": ("address,undefined,float-cast-overflow", "libasan.so"), "thread": ("thread", "libtsan.so")}
WHOLE_MODEL = "tests/backends/engine/test_fixtures.py::test_generation_matches_batched_and_then_alone_from_the_cache"
MODELS = ["baichuan-13b-cpu", "beacon-llama-cpu", "gguf-llama3-tied-speculating", "qwen2-moe-cpu"]
TESTS = ["tests/backends/ops/cpu", *(f"{WHOLE_MODEL}[{model}]" for model in MODELS)]
TESTS += ["--ignore=tests/backends/ops/cpu/test_machine.py"]  # it runs cmake, which hangs with ThreadSanitizer loaded
if "neon" not in available_levels():
    TESTS += ["-k", "not neon"]  # emulated, in a build of their own


def build(folder, checks):
    settings = {"SANITIZERS": checks, "LEVELS": ";".join(available_levels()), "Python_EXECUTABLE": sys.executable}
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", HERE, "-B", folder, "--log-level=WARNING", *definitions], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return next(folder.glob("_kernels*.so"))


def library(name):
    return subprocess.check_output([os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True).strip()


def passes(name, tests):
    checks, runtime = BUILDS[name]
    folder = ROOT / "build" / f"sanitize-{name}"
    module = build(folder, checks)
    for report in folder.glob("report.*"):
        report.unlink()
    options = f"log_path={folder / 'report'}:halt_on_error=1"
    environ = os.environ | {
        "SANITIZED_KERNELS": str(module),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", ROOT])),
        # Without the C++ library from the start, a sanitizer cannot follow exceptions.
        "LD_PRELOAD": f"{library(runtime)} {library('libstdc++.so')}",
        "ASAN_OPTIONS": f"{options}:detect_leaks=0",  # Python never frees everything
        "UBSAN_OPTIONS": f"{options}:print_stacktrace=1",
        "TSAN_OPTIONS": f"{options}:ignore_noninstrumented_modules=1",
        "OMP_NUM_THREADS": "1",
    }
    # Reports reach a file or standard error, which pytest must not hold back when the process is ended.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--capture=sys",
        "-pno:faulthandler",
        "-ptests.sanitizers.plugin",
        *tests,
    ]
    status = subprocess.run(command, env=environ, cwd=ROOT, check=False).returncode
    reports = [report.read_text() for report in folder.glob("report.*")]
    print(*reports, f"{checks} at {', '.join(available_levels())}: {'FAILED' if status or reports else 'passed'}")
    return not status and not reports


parser = argparse.ArgumentParser("python -m tests.sanitizers", description=__doc__, epilog="The rest goes to pytest.")
parser.add_argument("--only", choices=BUILDS)
arguments, rest = parser.parse_known_args()
results = [passes(name, rest or TESTS) for name in ([arguments.only] if arguments.only else BUILDS)]
sys.exit(not all(results))
