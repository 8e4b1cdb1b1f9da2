"""What LoRA adapters add to a block's matmuls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tgi_backends.checkpoints.slices import TensorSlice
from tgi_backends.layers.builder import FLOATS, Builder
from tgi_backends.ops.interface import LowRank, Ops


@dataclass(frozen=True)
class Updates:
    """Every adapter's change to one matrix."""

    ops: Ops[Any, Any]
    packed: Any

    def add(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        if adapters is not None:
            self.ops.add_low_rank(x, adapters, self.packed, out)


def load_updates(builder: Builder, *roles: str) -> Updates | None:
    """For the matrix that stacks `roles`. None if no adapter changes it."""
    updates, first_output = [], 0
    for role in roles if builder.adapters else ():
        for number, adapter in enumerate(builder.adapters, 1):
            if factors := adapter.get(role):
                down, up = map(_read, factors.slices(builder.share, builder.spec.attention.head_dim))
                updates.append(LowRank(number, first_output, down, up * factors.scale))
        first_output += builder.rows(role).rows if len(roles) > 1 else 0
    return Updates(builder.ops, builder.ops.pack_low_rank(updates)) if updates else None


def _read(part: TensorSlice) -> Tensor:
    return torch.from_numpy(part.read(0, part.rows)).view(FLOATS[part.dtype]).float()
