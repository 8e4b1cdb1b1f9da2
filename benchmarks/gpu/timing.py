"""Each kernel's time beside PyTorch's."""

import time
from collections.abc import Callable

import torch
import triton

from benchmarks.gpu.shapes import Shape
from benchmarks.gpu.workloads import Sizes, Workloads
from tgi_backends.ops.reference import ReferenceOps
from tgi_backends.ops.triton import TritonOps


def describe_device(device: torch.device) -> tuple[str, float]:
    """Its name with the versions in use, and its rated memory bandwidth in bytes a second."""
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    if device.type != "cuda":
        return f"Triton's interpreter, whose times mean nothing; {versions}", float("nan")
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    bandwidth = 2 * properties["mem_clock_rate"] * 1000 * properties["mem_bus_width"] / 8
    return f"{torch.cuda.get_device_name(device)}, {bandwidth / 1e9:.0f} GB/s; {versions}", bandwidth


def time_kernels(shape: Shape, device: torch.device, sizes: Sizes) -> None:
    """Prints as it goes. PyTorch multiplies by dense weights where ours are quantised."""
    ours, theirs = (Workloads(kind(device, shape.dtype), shape, sizes).all() for kind in (TritonOps, ReferenceOps))
    print(f"\n{shape.name + ', microseconds':<52}{'ours':>10}{'PyTorch':>10}{'ratio':>8}", flush=True)
    for name in ours:
        own = _microseconds(ours[name]().run, device)
        peer = theirs[name]()
        other = _microseconds(peer.in_torch or peer.run, device)
        del peer
        print(f"{name:<52}{own:>10.1f}{other:>10.1f}{other / own:>8.2f}", flush=True)


def _microseconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":  # by events, with the L2 cache cleared before each run
        return float(triton.testing.do_bench(call, warmup=5, rep=25, return_mode="median")) * 1e3
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6
