"""What this machine offers the kernels: instruction sets, cores, and peak rates."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from tgi_backends.common.cgroups import cpu_quotas
from tgi_backends.common.errors import LoadError
from tgi_backends.ops.cpu import _kernels
from tgi_backends.ops.cpu.memory import map_zeros

_LEVEL_VARIABLE = "LIGHTSHARD_CPU_LEVEL"
_THREADS_VARIABLE = "LIGHTSHARD_THREADS"
_MOST_THREADS = 1024
# A small virtual machine may report siblings that are really separate cores, and using true ones costs little.
_SMALL_MACHINE_CPUS = 8
_BYTES_BEYOND_CACHES = 1 << 30


class MachineLimits(NamedTuple):
    """Per second. A multiply-add counts as two operations; a dot product that the processor lacks is None."""

    read_bytes: float
    float32_flops: float
    bfloat16_flops: float | None
    int8_ops: float | None
    int16_ops: float | None


def available_levels() -> list[str]:
    """The instruction sets that this processor runs, best first, from the one in LIGHTSHARD_CPU_LEVEL down."""
    levels = _kernels.levels()
    forced = os.environ.get(_LEVEL_VARIABLE, "").strip().lower().replace("-", "_")
    if forced and forced not in levels:
        raise LoadError(f"{_LEVEL_VARIABLE} is {forced!r}. On this processor, set it to one of: {', '.join(levels)}.")
    return levels[levels.index(forced) :] if forced else levels


def default_threads(local_ranks: int = 1) -> int:
    """Threads for one rank: LIGHTSHARD_THREADS, or its share of the cores that affinity and CPU quota allow."""
    if setting := os.environ.get(_THREADS_VARIABLE, "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= _MOST_THREADS:
            raise LoadError(f"{_THREADS_VARIABLE} is {setting!r}. Set it to a whole number from 1 to {_MOST_THREADS}.")
        return int(setting)
    return max(usable_cores() // local_ranks, 1)


def usable_cores(root: Path = Path("/")) -> int:
    """Hardware threads of one core share its vector units, so on a large machine they count once."""
    cores = _allowed_cores(root)
    count = max(len(cores), min(sum(map(len, cores)), _SMALL_MACHINE_CPUS))
    return max(min([count, *(math.floor(quota + 0.5) for quota in cpu_quotas(root))]), 1)


def cpus_of_rank(rank: int, ranks: int, root: Path = Path("/")) -> list[int]:
    """A run of neighbouring cores, or all of them if there are too few to share out."""
    cores = _allowed_cores(root)
    if len(cores) >= ranks:
        cores = cores[rank * len(cores) // ranks : (rank + 1) * len(cores) // ranks]
    return [cpu for core in cores for cpu in core]


def machine_limits(threads: int | None = None) -> MachineLimits:
    """Measure the best rates that `threads` threads reach. Takes about a second."""
    executor = _kernels.Executor(available_levels()[0], threads or default_threads())
    data = map_zeros(_BYTES_BEYOND_CACHES, huge_pages=True).fill_(1)
    return MachineLimits(
        executor.measure_reading(data.data_ptr(), len(data)),
        executor.measure_arithmetic("float32"),
        executor.measure_arithmetic("bfloat16") or None,
        executor.measure_arithmetic("int8") or None,
        executor.measure_arithmetic("int16") or None,
    )


def _allowed_cores(root: Path) -> list[list[int]]:
    """The hardware threads of each core that this process may use, NUMA node by NUMA node."""
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = "".join(path.name for path in folder.glob("node[0-9]*"))
        cores.setdefault((node, _read(folder / "topology/thread_siblings_list") or str(cpu)), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
