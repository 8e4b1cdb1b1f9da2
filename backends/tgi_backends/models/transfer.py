"""Copies between the host and a GPU that allocate nothing and never make the host wait for queued work.

They go through pinned memory that is allocated once. Numpy fills it, since torch would wake its thread pool to do so.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_SEGMENTS = 4
_SEGMENT_WORDS = 1 << 20
_DOWNLOADS_AT_ONCE = 3  # up to two earlier steps' results may still be unread
_TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32")}


def aligned(words: int) -> int:
    """Rounded up to 16 bytes, as kernels compiled for aligned pointers expect."""
    return words + -words % 4


def pinned(words: int) -> tuple[Tensor, np.ndarray]:
    tensor = torch.empty(words, dtype=torch.int32, pin_memory=True)
    return tensor, tensor.numpy()


class _Segment(NamedTuple):
    tensor: Tensor
    array: np.ndarray  # the same memory
    read: torch.cuda.Event


class Uploads:
    """A ring of pinned segments. One is written again only after the GPU has read it, many steps earlier."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        segments = _SEGMENTS if device.type == "cuda" else 0
        self._segments = deque(_Segment(*pinned(_SEGMENT_WORDS), torch.cuda.Event()) for _ in range(segments))
        self._used = 0

    def copy(self, values: Sequence[int] | np.ndarray, target: Tensor) -> None:
        """Queue a copy to the start of the contiguous int32 `target`. The caller may change `values` at once."""
        words = np.asarray(values, np.int32)
        if not self._segments:
            target[: len(words)] = torch.from_numpy(words)
            return
        for first in range(0, len(words), _SEGMENT_WORDS):
            piece = words[first : first + _SEGMENT_WORDS]
            target[first : first + len(piece)].copy_(self._stage(piece), non_blocking=True)

    def _stage(self, words: np.ndarray) -> Tensor:
        if self._used + len(words) > _SEGMENT_WORDS:
            self._segments[0].read.record()
            self._segments.rotate()
            self._segments[0].read.synchronize()
            self._used = 0
        tensor, array, _ = self._segments[0]
        place = slice(self._used, self._used + len(words))
        array[place] = words
        self._used = aligned(place.stop)
        return tensor[place]


class Mirror:
    """Int32 words that the host writes in `host` and kernels read in `tensor`. On a CPU they are the same memory."""

    def __init__(self, uploads: Uploads, words: int) -> None:
        self.host = np.zeros(words, np.int32)
        self.tensor = torch.from_numpy(self.host).to(uploads.device)
        self._uploads = None if uploads.device.type == "cpu" else uploads

    def send(self, start: int, stop: int) -> None:
        if self._uploads:
            self._uploads.copy(self.host[start:stop], self.tensor[start:stop])

    def put(self, *arrays: np.ndarray) -> list[Tensor]:
        """The arrays on the device, in one copy. They last until the next call."""
        tensors, start = [], 0
        for array in arrays:
            words = array.ravel().view(np.int32)
            place = slice(start, start + len(words))
            self.host[place] = words
            tensors.append(self.tensor[place].view(_TORCH_TYPES[array.dtype]).view(array.shape))
            start = aligned(place.stop)
        self.send(0, start)
        return tensors


class Download:
    """Tensors on their way to the host. Work that is queued afterwards may overwrite the originals."""

    def __init__(self, copies: Sequence[Tensor], arrived: torch.cuda.Event | None) -> None:
        self._copies, self._arrived = copies, arrived
        self._values = None if arrived else [copy.tolist() for copy in copies]

    def wait(self) -> list[list[Any]]:
        if self._arrived:
            self._arrived.synchronize()
        return self._values or [copy.tolist() for copy in self._copies]


class Downloads:
    """Pinned buffers that results land in by turns. One is replaced only if a result is larger than `words`."""

    def __init__(self, device: torch.device, words: int) -> None:
        count = _DOWNLOADS_AT_ONCE if device.type == "cuda" else 0
        self._buffers = deque((pinned(words)[0], torch.cuda.Event()) for _ in range(count))

    def start(self, tensors: Sequence[Tensor]) -> Download:
        """The tensors must be contiguous."""
        if not self._buffers:
            return Download(tensors, None)
        self._buffers.rotate()
        buffer, arrived = self._buffers[0]
        sizes = [aligned(-(-tensor.nbytes // 4)) for tensor in tensors]
        if sum(sizes) > len(buffer):
            buffer = pinned(2 * sum(sizes))[0]
            self._buffers[0] = buffer, arrived
        copies, start = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            copy = buffer[start : start + size].view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
            copies.append(copy.copy_(tensor, non_blocking=True))
            start += size
        arrived.record()
        return Download(copies, arrived)
