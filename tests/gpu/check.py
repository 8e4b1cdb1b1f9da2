"""Run the CUDA path's tests on a card, in several processes, since most of their time goes to compiling.

Other arguments, such as `-k attention`, go to pytest.
"""

import argparse
import io
import os
import sys
from contextlib import redirect_stdout

from benchmarks.gpu.bare_tree import ROOT, fresh_processes, prepare

_KERNEL_TESTS = "tests/backends/ops/triton"
_TESTS = [_KERNEL_TESTS, "tests/gpu/test_real_shapes.py", "tests/gpu/test_engine.py"]
_MOST_PROCESSES = 8
_BYTES_PER_PROCESS = 10 << 30
_NOTHING_SELECTED = 5


class _Share:
    """A pytest plugin that keeps every `count`th test."""

    def __init__(self, index, count):
        self._kept = slice(index, None, count)

    def pytest_collection_modifyitems(self, items):
        items[:] = items[self._kept]


def run_share(index, count, options):
    import pytest

    os.chdir(ROOT)
    # The other conftest files need the server's packages or the C++ kernels.
    isolation = ["--noconftest", "-p", f"{_KERNEL_TESTS.replace('/', '.')}.conftest", "-p", "no:cacheprovider"]
    with redirect_stdout(io.StringIO()) as report:
        code = pytest.main([*_TESTS, *isolation, "-q", "--tb=short", *options], [_Share(index, count)])
    return int(code), report.getvalue()


def count_processes(toy):
    import torch

    by_memory = 2 if toy else torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_PROCESS
    return max(min(_MOST_PROCESSES, os.cpu_count(), by_memory), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="try this program on the CPU, with tiny shapes")
    arguments, options = parser.parse_known_args()
    prepare(arguments.toy)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    count = count_processes(arguments.toy)
    codes = set()
    with fresh_processes(count) as pool:
        for job in [pool.submit(run_share, index, count, options) for index in range(count)]:
            code, report = job.result()
            print(report, flush=True)
            codes.add(code)
    passed = codes - {_NOTHING_SELECTED} == {0}
    print("Every check passed." if passed else "Some checks failed, or none ran.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
