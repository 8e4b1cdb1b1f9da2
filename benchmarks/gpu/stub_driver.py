"""Triton's real driver module and C launcher, on a stub of `libcuda` that checks each launch and runs nothing."""

import ctypes
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import triton
from torch import Tensor
from triton.backends.nvidia import driver

from benchmarks.gpu.absent_gpu import GPUS, AbsentGpu
from benchmarks.gpu.bare_tree import ROOT

# Triton's cache of its own module goes by this path, so it is not a temporary one.
_FOLDER = ROOT / "build" / "stub-driver"
_SCRATCH_POINTERS = [64, 64]  # which Triton adds to every kernel's parameters


class StubDriver(AbsentGpu):
    """Activate it before anything loads a real `libcuda`. Tensors on the meta device stand for the GPU's."""

    def activate(self) -> None:
        self._stub = _load_stub()
        (ctypes.c_int * 2).in_dll(self._stub, "stub_gpu")[:] = list(GPUS[self.get_current_device()])
        self.utils = driver.CudaUtils()
        super().activate()

    @property
    def launches(self) -> int:
        """How many the stub has accepted in this process."""
        return ctypes.c_long.in_dll(self._stub, "stub_launches").value

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        files = triton.runtime.cache.get_cache_manager(metadata.hash)
        cubin, ptx = (Path(files.get_file(f"{metadata.name}.{kind}")) for kind in ("cubin", "ptx"))
        self.load_binary(metadata.name, cubin.read_bytes(), metadata.shared, self.get_current_device())
        _check_parameters(source.signature.values(), ptx.read_text())
        launcher = driver.CudaLauncher(source, metadata)

        def launch(*arguments: Any) -> None:
            if any(isinstance(argument, Tensor) and argument.is_cpu for argument in _flatten(arguments)):
                raise ValueError(f"{metadata.name} was given a tensor in the host's memory")
            launcher(*arguments)

        return launch


def _check_parameters(signature: Iterable[Any], ptx: str) -> None:
    """The driver reads as many bytes as the kernel declares, whatever the launcher has put there."""
    kinds = [kind for kind in _flatten(signature) if kind != "constexpr"]
    passed = [64 if kind[0] == "*" else max(int(re.sub(r"\D", "", kind)), 8) for kind in kinds] + _SCRATCH_POINTERS
    entry = ptx.partition(".entry")[2].partition(")")[0]
    declared = [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    if passed != declared:
        raise ValueError(f"The launcher passes parameters of {passed} bits, and the kernel takes {declared}")


def _flatten(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flatten(value) if isinstance(value, tuple) else [value]


@cache
def _load_stub() -> ctypes.CDLL:
    _FOLDER.mkdir(parents=True, exist_ok=True)
    built = _FOLDER / f"{os.getpid()}.so"  # other processes may be loading theirs
    source = Path(__file__).with_name("stub_libcuda.c")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{folder}" for folder in driver.include_dirs)]
    subprocess.run([os.environ.get("CC") or "cc", source, *options, "-o", built], check=True)
    triton.knobs.nvidia.libcuda_path = str(_FOLDER)
    return ctypes.CDLL(str(built.replace(_FOLDER / "libcuda.so.1")))
