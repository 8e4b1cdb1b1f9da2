"""Giving a large request's memory back to the system. glibc would keep each thread's peak for as long as it runs."""

from collections.abc import Callable
from typing import TypeVar

from tgi_backends.common.heap import trim_heap

T = TypeVar("T")

_LARGE_BYTES = 65_536  # of text to tokenise, which takes far longer than a trim


def run_and_trim(size: int, work: Callable[[], T]) -> T:
    """Run work on `size` bytes of text. If that is large, release the free pages that it leaves amid the heap."""
    try:
        return work()
    finally:
        if size > _LARGE_BYTES:
            trim_heap()
