"""What the blocks of one rank are made from: its slices of the weights, and the buffers that they share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.checkpoints.slices import TensorSlice
from tgi_backends.layers.parallel import Group
from tgi_backends.ops.interface import Norm, Ops, WeightRows
from tgi_backends.ops.reference import as_floats
from tgi_backends.ops.rounding import rounded
from tgi_backends.planning.shares import share_of
from tgi_backends.specs.model import Activation, NormSpec

if TYPE_CHECKING:
    from tgi_backends.layers.adapters import AdaptedMatrix

MOST_LOADED_ADAPTERS = 256  # at once, besides those that the model started with
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Builder:
    """Weights are asked for by role, such as "layers.0.q"; the checkpoint knows their names and their split."""

    def __init__(
        self, checkpoint: Checkpoint, ops: Ops[Any, Any], group: Group, step_tokens: int, loads_adapters: bool = False
    ) -> None:
        self.spec = checkpoint.spec
        self.shares = [share_of(checkpoint, rank, group.size) for rank in range(group.size)]
        self.share = self.shares[group.rank]
        self.ops = ops
        self.group = group
        self.adapters = checkpoint.adapters
        self.loads_adapters = loads_adapters  # more may come later, so every matrix must be ready for them
        self.adapted_matrices: list[AdaptedMatrix] = []  # where those will go
        self.unmerged = checkpoint.unmerged
        self._checkpoint = checkpoint
        self.is_first = group.rank == 0
        self._step_tokens = step_tokens
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def has(self, role: str) -> bool:
        return role in self._checkpoint.weights

    def rows(self, role: str, *, unit_length: bool = False) -> WeightRows:
        part = self._checkpoint.slice(role, self.share)
        dtype = FLOATS.get(part.dtype)
        stored = WeightRows(
            part.rows,
            part.columns,
            lambda start, stop: torch.from_numpy(part.read(start, stop)).view(dtype or torch.uint8),
            None if dtype else part.dtype,
            None if part.order is None else torch.from_numpy(part.order),
        )
        if dtype and (factors := self._checkpoint.own_factors.get(role)):
            held_as = None if part.held_as == part.dtype else part.held_as
            stored = merged(stored, *factors.slices(self.share, self.spec.attention.head_dim, held_as), factors.scale)
        weight = _unit_rows(stored if dtype else as_floats(stored)) if unit_length else stored
        return weight if part.held_as == part.dtype else rounded(weight, part.held_as, self.ops)

    def vector(self, role: str) -> Tensor:
        stored = self.rows(role)
        return stored.read(0, stored.rows).flatten().to(self.ops.device, torch.float32)

    def norm(self, role: str, spec: NormSpec) -> Norm:
        if not spec.weighted:
            return Norm(torch.ones(self.spec.hidden_size, device=self.ops.device), spec.eps, None, spec.centred)
        return Norm(self.vector(role) + spec.offset, spec.eps, self.bias([role]), spec.centred)

    def matrix(self, *roles: str, activation: Activation | None = None) -> Any:
        return self.ops.pack([self.rows(role) for role in roles], self.bias(roles), activation)

    def gated_matrix(self, gate: str, up: str, activation: Activation) -> Any:
        return self.ops.pack_gated(self.rows(gate), self.rows(up), self.bias([gate, up]), activation)

    def summed_matrix(self, role: str) -> Any:
        """A matrix whose inputs are split over ranks. An all-reduce follows, so only one rank adds the bias."""
        return self.ops.pack([self.rows(role)], self.bias([role]) if self.is_first else None)

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None, rows: int | None = None) -> Tensor:
        """Layers run one after another, so all that ask for the same buffer get the same memory."""
        key = (name, width, dtype, rows)
        if key not in self._buffers:
            shape = (rows or self._step_tokens, width)
            # A padded step computes on rows that nothing has written.
            allocate = torch.zeros if self.ops.captures_buckets else torch.empty
            self._buffers[key] = allocate(shape, dtype=dtype or self.ops.activation_dtype, device=self.ops.device)
        return self._buffers[key]

    def input_of(self, role: str, name: str) -> tuple[Tensor, Tensor]:
        """The input buffer of a `summed_matrix`, and the part of it that this rank fills.

        They differ where a rank's columns end inside a quantised block. It keeps the whole block, and multiplies the
        other ranks' columns by zeros.
        """
        part = self._checkpoint.slice(role, self.share)
        used = part.used_columns
        whole = self.buffer(f"{name} {used}", part.columns)
        whole[:, : used.start] = 0
        whole[:, used.stop :] = 0
        return whole, whole[:, used.start : used.stop]

    def bias(self, roles: Sequence[str]) -> Tensor | None:
        if not any(self.has(f"{role}.bias") for role in roles):
            return None
        return torch.cat(
            [
                self.vector(f"{role}.bias")
                if self.has(f"{role}.bias")
                else torch.zeros(self.rows(role).rows, device=self.ops.device)
                for role in roles
            ]
        )


def read_floats(part: TensorSlice, start: int = 0, stop: int | None = None) -> Tensor:
    return torch.from_numpy(part.read(start, part.rows if stop is None else stop)).view(FLOATS[part.dtype]).float()


def merged(weight: WeightRows, down: TensorSlice, up: TensorSlice, scale: float) -> WeightRows:
    """`weight + scale * up @ down`, in float32."""
    scaled = scale * read_floats(down)
    return replace(weight, read=lambda start, stop: weight.read(start, stop) + read_floats(up, start, stop) @ scaled)


def _unit_rows(weight: WeightRows) -> WeightRows:
    return replace(weight, read=lambda start, stop: functional.normalize(weight.read(start, stop).float()))
