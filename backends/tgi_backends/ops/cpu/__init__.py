"""The ops as C++ kernels for x86-64 and Arm64 processors."""

from tgi_backends.ops.cpu.machine import available_levels, default_threads, machine_limits
from tgi_backends.ops.cpu.ops import CpuOps

__all__ = ["CpuOps", "available_levels", "default_threads", "machine_limits"]
