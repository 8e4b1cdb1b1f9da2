"""Scratch memory for kernels, so that nothing is allocated inside a step."""

import math

import torch
from torch import Tensor


class Workspace:
    """Named buffers that grow to the largest size asked for. Warm-up asks for every size, so they grow only then."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._outgrown: list[Tensor] = []  # a CUDA graph may still hold their addresses

    def take(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """A contiguous tensor that is valid until `name` is taken again. A buffer starts as zeros."""
        size, buffer = math.prod(shape), self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < size:
            if buffer is not None:
                self._outgrown.append(buffer)
            buffer = self._buffers[name, dtype] = torch.zeros(size, dtype=dtype, device=self._device)
        return buffer[:size].view(shape)
