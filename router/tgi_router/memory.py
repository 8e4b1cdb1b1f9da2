"""Giving a large request's memory back to the system. glibc would keep each thread's peak for as long as it runs."""

import ctypes
import platform
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 65_536  # of text to tokenise, which takes far longer than a trim


def pin_mmap_threshold() -> None:
    """Keep glibc's default. Left alone, it rises to the largest block ever freed, and such blocks stay in the heap."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def run_and_trim(size: int, work: Callable[[], T]) -> T:
    """Run work on `size` bytes of text. If that is large, release the free pages that it leaves amid the heap."""
    try:
        return work()
    finally:
        if _GLIBC and size > _LARGE_BYTES:
            _GLIBC.malloc_trim(0)
