"""The limits that a container, or any other control group, puts on this process. Versions 1 and 2 are both read."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def cpu_quotas(root: Path = _ROOT) -> Iterator[float]:
    """The quota, in cores, of each group that has one."""
    for folder, is_v1 in _groups("cpu", root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0:
                yield quota / period


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that this process may still take: the host's, or fewer under the limit of a group."""
    room = [psutil.virtual_memory().available]
    for folder, is_v1 in _groups("memory", root):
        limit, usage, prefix = ("limit_in_bytes", "usage_in_bytes", "total_") if is_v1 else ("max", "current", "")
        # The page cache, which a download has just filled, is given back on demand.
        counts = _counts(folder / "memory.stat")
        cache = sum(counts.get(prefix + key, 0) for key in ("active_file", "inactive_file"))
        with suppress(OSError, ValueError):  # no such group here, or no limit
            most, used = (int((folder / f"memory.{name}").read_text()) for name in (limit, usage))
            room.append(most - used + cache)
    return max(min(room), 0)


def oom_kills(root: Path = _ROOT) -> int | None:
    """How many processes of this one's group the kernel has killed for memory, if it says."""
    for folder, is_v1 in _groups("memory", root):
        if "oom_kill" in (counts := _counts(folder / ("memory.oom_control" if is_v1 else "memory.events"))):
            return counts["oom_kill"]
    return None


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """This process's group and each one above it, with whether it is of version 1."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(name.lstrip("/"))
            yield from ((mount / each, bool(controllers)) for each in (group, *group.parents))


def _counts(path: Path) -> dict[str, int]:
    try:
        return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}
    except OSError:
        return {}
