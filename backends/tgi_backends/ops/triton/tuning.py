"""Times a few kernels for each shape at warm-up, and keeps the fastest correct one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Trial(NamedTuple):
    """One shape's work, on made-up inputs that are typical of a real step."""

    run: Callable[[str], Tensor]  # queues the named candidate and gives its result; must be safe to capture
    expected: Tensor  # from plain PyTorch
    tolerance: float = 0.02  # of each row's error, relative to the row's norm


class Tuner:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def choose(self, shape: str, candidates: Sequence[str], make_trial: Callable[[], Trial], rows: int) -> str:
        """The candidate to run for `shape`: the first, until `tune` has found a better one."""
        return candidates[0]

    def tune(self) -> None:
        """Time the shapes that `choose` has met, those of fewest rows first."""
