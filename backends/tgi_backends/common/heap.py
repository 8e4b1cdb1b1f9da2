"""Keeping Python's collector and C's allocator from wasting time and memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MMAP_THRESHOLD = -3


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For large imports. Their objects live as long as the process, so collections would walk them for nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def pin_mmap_threshold() -> None:
    """Keep glibc's default. Left alone, it rises to the largest block ever freed, and such blocks stay in the heap."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def trim_heap() -> None:
    """Give the free pages amid the heap back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
