from functools import cache

import pytest
import torch

from tests.backends.ops.cpu import emulation
from tgi_backends.ops.cpu import CpuOps, _kernels, available_levels
from tgi_backends.ops.cpu import ops as ops_module

# More than the machine may have, and an odd number, so that shares are uneven and get stolen.
THREADS = 3
EMULATED_LEVELS = [level for level in emulation.LEVELS if level not in _kernels.levels()]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def arm_binary(tmp_path_factory):
    if not emulation.TOOLS_FOUND:
        pytest.skip("needs Debian's qemu-user and g++-aarch64-linux-gnu, with cmake and make")
    return emulation.build(tmp_path_factory.mktemp("arm"))


@pytest.fixture(
    scope="module",
    params=[*available_levels(), *(pytest.param(level, marks=pytest.mark.slow) for level in EMULATED_LEVELS)],
)
def make_ops(request):
    """Gives `CpuOps` of a dtype at each level: this processor's own, and Arm's under emulation."""
    level = request.param
    if level not in EMULATED_LEVELS:
        yield cache(lambda dtype: CpuOps(dtype, THREADS, level))
        return
    executor = emulation.EmulatedExecutor(request.getfixturevalue("arm_binary"), level, THREADS)

    @cache
    def make(dtype):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_kernels, "Executor", lambda level, threads: executor)
            patch.setattr(ops_module, "_execute", emulation.EmulatedExecutor.execute)
            return CpuOps(dtype, THREADS, level)

    with executor.process:
        yield make
