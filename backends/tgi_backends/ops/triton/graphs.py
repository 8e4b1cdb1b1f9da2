"""CUDA graphs that share one memory pool."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakSet

import torch


@dataclass(frozen=True, eq=False)
class Replay:
    graph: torch.cuda.CUDAGraph
    forward: Callable[[], None]  # keeps alive the buffers whose addresses the graph holds

    def __call__(self) -> None:
        self.graph.replay()


class GraphPool:
    """Sharing is safe because graphs replay one at a time and keep no result in the pool's memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # A pool dies with its last graph, and its handle may not be used again.
        self._live: WeakSet[Replay] = WeakSet()

    def capture(self, forward: Callable[[], None]) -> Replay:
        # Compiling, cuBLAS's workspace for this stream and NCCL's connections cannot be set up during a capture.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            forward()
        self._stream.synchronize()

        sibling = next(iter(self._live), None)
        graph = torch.cuda.CUDAGraph()
        pool = sibling.graph.pool() if sibling else None
        # Thread-local, or a call from another thread, such as NCCL's watchdog, would void the capture.
        with _no_garbage_collection(), torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            forward()
        replay = Replay(graph, forward)
        self._live.add(replay)
        return replay


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing a dead model's graphs or pinned memory in the middle of a capture would void it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
