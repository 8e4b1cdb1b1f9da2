"""Zeroed memory whose pages are mapped only when they are first touched."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20
_ALIGNMENT = 128


def map_zeros(size: int, *, huge_pages: bool) -> Tensor:
    slack = _HUGE_PAGE if huge_pages else 1
    mapping = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # a system without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    data = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -data.data_ptr() % slack
    return data[start : start + size]


class Arena:
    """Lays matrices end to end, so that small ones share huge pages. A region is freed with its last matrix."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = map_zeros(max(size, _ARENA_BYTES), huge_pages=True)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken
