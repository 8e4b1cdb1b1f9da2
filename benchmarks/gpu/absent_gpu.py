"""A Triton driver for a GPU that is not there: launches compile for it as they really would, and run nothing."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

# Multiprocessors, and the shared memory that one program may have: T4, A100, A10, L4, H100, B200 and RTX 5090.
GPUS = {
    75: (40, 64 << 10),
    80: (108, 163 << 10),
    86: (72, 99 << 10),
    89: (58, 99 << 10),
    90: (132, 227 << 10),
    100: (148, 227 << 10),
    120: (170, 99 << 10),
}


class Compiled(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_memory: int


class AbsentGpu:
    """Once active, a launch raises Triton's `OutOfResources` if it needs more shared memory than the GPU has."""

    def __init__(self, capability: int) -> None:
        self._capability = capability
        self.compiled: list[Compiled] = []
        self.utils = self

    def activate(self) -> None:
        triton.runtime.driver.set_active(self)

    def get_current_device(self) -> int:
        # Triton keeps compiled kernels by device, so each GPU needs a number of its own.
        return self._capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return dict(zip(("multiprocessor_count", "max_shared_mem"), GPUS[self._capability], strict=True))

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: None

    def load_binary(self, name: str, cubin: bytes, shared_memory: int, device: int) -> tuple[int, ...]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        usage = {key: int(value) for key, value in re.findall(r"(REG|STACK):(\d+)", report)}
        self.compiled.append(Compiled(name, usage["REG"], usage["STACK"], shared_memory))
        return 1, 1, usage["REG"], usage["STACK"], 1024

    def unload_module(self, module: int) -> None:
        pass
