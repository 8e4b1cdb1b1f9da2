"""Print what the stub driver makes of launches that a GPU would refuse. A process, since it loads its own libcuda."""

import os
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
import triton.language as tl

from benchmarks.gpu.absent_gpu import GPUS
from benchmarks.gpu.stub_driver import StubDriver


@triton.jit
def _copy(source, target):
    """Transposing goes through shared memory."""
    places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(target + places, tl.trans(tl.load(source + places)))


def main():
    driver, x = StubDriver(90), torch.empty(1024, device="meta")
    driver.activate()
    kernel = _copy[(1,)](x, x)
    print(f"fine: {driver.launches} launched")

    def on_a_tiny_gpu():
        GPUS[86] = (1, 1024)
        StubDriver(86).activate()
        _copy[(1,)](x, x)

    for name, launch in {
        "grid": lambda: _copy[(1, 65536)](x, x),
        "host tensor": lambda: _copy[(1,)](x, torch.empty(1024)),
        "shared memory": on_a_tiny_gpu,
        "parameters": lambda: driver.launcher_cls(SimpleNamespace(signature={0: "*fp32", 1: "i32"}), kernel.metadata),
    }.items():
        try:
            launch()
        except Exception as error:
            print(f"{name}: {str(error).partition(', Required')[0]}")


if __name__ == "__main__":
    main()
