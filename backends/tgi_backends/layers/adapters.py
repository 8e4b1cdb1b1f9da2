"""What LoRA adapters add to a block's matmuls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tgi_backends.checkpoints.adapters import Factors
from tgi_backends.layers.builder import Builder, read_floats
from tgi_backends.ops.interface import LowRank, Ops


@dataclass(frozen=True)
class Updates:
    """Every adapter's change to one matrix."""

    ops: Ops[Any, Any]
    packed: Any
    # That of an adapter given as the model, if the matrix is stored quantised, and its number for every token.
    own: tuple[Any, Tensor] | None

    def add(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        if self.own:
            self.ops.add_low_rank(x, self.own[1][: len(x)], self.own[0], out)
        if self.packed is not None and adapters is not None:
            self.ops.add_low_rank(x, adapters, self.packed, out)


def load_updates(builder: Builder, *roles: str) -> Updates | None:
    """For the matrix that stacks `roles`. None if no adapter changes it."""
    return pack_updates(builder, *read_updates(builder, *roles))


def read_updates(builder: Builder, *roles: str) -> tuple[list[LowRank], list[LowRank]]:
    """Those of the adapters that share batches, and those of an adapter that is given as the model."""

    def update(number: int, factors: Factors) -> LowRank:
        down, up = map(read_floats, factors.slices(builder.share, builder.spec.attention.head_dim))
        return LowRank(number, first_output, down, up * factors.scale)

    shared, own, first_output = [], [], 0
    for role in roles if builder.adapters or builder.unmerged else ():
        numbered = enumerate(builder.adapters, 1)
        shared += [update(number, adapter.factors[role]) for number, adapter in numbered if role in adapter.factors]
        own += [update(1, builder.unmerged[role])] if role in builder.unmerged else []
        first_output += builder.rows(role).rows if len(roles) > 1 else 0
    return shared, own


def pack_updates(builder: Builder, shared: list[LowRank], own: list[LowRank]) -> Updates | None:
    if not shared and not own:
        return None
    ops = builder.ops
    everywhere = (ops.pack_low_rank(own), builder.buffer("ones", 1, torch.int32).fill_(1).flatten()) if own else None
    return Updates(ops, ops.pack_low_rank(shared) if shared else None, everywhere)
