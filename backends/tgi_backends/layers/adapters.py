"""What LoRA adapters add to a block's matmuls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    packed: Any  # of the adapters that the model started with
    # That of an adapter given as the model, if the matrix is stored quantised, and its number for every token.
    own: tuple[Any, Tensor] | None
    # Of those loaded since, by number. Each is packed alone, so that it comes and goes without a copy of the others.
    loaded: dict[int, Any] = field(default_factory=dict)

    def add(self, x: Tensor, adapters: Tensor | None, out: Tensor) -> None:
        if self.own:
            self.ops.add_low_rank(x, self.own[1][: len(x)], self.own[0], out)
        if adapters is None:
            return
        if self.packed is not None:
            self.ops.add_low_rank(x, adapters, self.packed, out)
        for packed in self.loaded.values():
            self.ops.add_low_rank(x, adapters, packed, out)


class AdaptedMatrix:
    """The matrix that stacks `roles`. One that is multiplied in several parts has `Updates` for each."""

    def __init__(
        self,
        builder: Builder,
        roles: Sequence[str],
        parts: int = 1,
        part_of: Callable[[LowRank, int], LowRank] = lambda update, _: update,
    ) -> None:
        self._builder, self._part_of = builder, part_of
        self._first_outputs, first_output = {}, 0
        for role in roles if builder.adapters or builder.unmerged or builder.loads_adapters else ():
            self._first_outputs[role] = first_output
            first_output += builder.rows(role).rows if len(roles) > 1 else 0
        shared = [one for number, each in enumerate(builder.adapters, 1) for one in self.read(number, each.factors)]
        own = self.read(1, builder.unmerged)
        self.updates: list[Updates] = []  # stays empty if no adapter can ever change the matrix
        for part in range(parts if shared or own or builder.loads_adapters else 0):
            everywhere = None
            if own:
                everywhere = self.pack(own, part), builder.buffer("ones", 1, torch.int32).fill_(1).flatten()
            self.updates.append(Updates(builder.ops, self.pack(shared, part) if shared else None, everywhere))
        if builder.loads_adapters:
            builder.adapted_matrices.append(self)

    def read(self, number: int, by_role: Mapping[str, Factors]) -> list[LowRank]:
        """This rank's share of what one adapter adds."""
        updates = []
        for role, first_output in self._first_outputs.items():
            if factors := by_role.get(role):
                down, up = map(read_floats, factors.slices(self._builder.share, self._builder.spec.attention.head_dim))
                updates.append(LowRank(number, first_output, down, up * factors.scale))
        return updates

    def pack(self, updates: Sequence[LowRank], part: int) -> Any:
        return self._builder.ops.pack_low_rank([self._part_of(update, part) for update in updates])


def load_updates(builder: Builder, *roles: str) -> Updates | None:
    """For the matrix that stacks `roles`. None if no adapter can ever change it."""
    return next(iter(AdaptedMatrix(builder, roles).updates), None)
