"""The reference ops on weights that stay quantised, so that a model still fits when a fast kernel falls back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.sources.stored import bytes_of
from tgi_backends.ops.interface import SamplingTensors, WeightRows
from tgi_backends.ops.reference import ReferenceOps, stack_dense
from tgi_backends.ops.widening import widen
from tgi_backends.specs.model import Activation

_WEIGHTS_PER_SLICE = 1 << 22
_ROWS_PER_SORT = 16  # sampling holds about twenty copies of the logits


@dataclass(frozen=True)
class _Part:
    data: Tensor  # floats, or the bytes of blocks
    block_format: str | None = None
    places: Tensor | None = None  # where the blocks hold each column, if not in order

    def floats(self, rows: Tensor) -> Tensor:
        """Dequantise some rows of `data`, with the columns in their own order."""
        held = widen(rows, self.block_format) if self.block_format else rows
        return held if self.places is None else held[:, self.places]


@dataclass(frozen=True)
class CompactMatrix:
    parts: tuple[_Part, ...]
    bias: Tensor | None
    activation: Activation | None

    def __len__(self) -> int:
        return sum(len(part.data) for part in self.parts)

    def rows(self, indices: Tensor) -> Tensor:
        (part,) = self.parts
        return part.floats(part.data[indices])

    def multiply(self, x: Tensor) -> Tensor:
        out, done = x.new_empty(len(x), len(self)), 0
        for part in self.parts:
            is_ready = part.data.dtype == x.dtype
            for rows in part.data.split(len(part.data) if is_ready else max(_WEIGHTS_PER_SLICE // x.shape[1], 1)):
                out[:, done : done + len(rows)] = functional.linear(x, part.floats(rows).to(x.dtype))
                done += len(rows)
        return out if self.bias is None else out.add_(self.bias)


class CompactOps(ReferenceOps):
    """Weights stay in their stored format, and are dequantised a slice at a time in every step."""

    def pack(
        self, parts: Sequence[WeightRows], bias: Tensor | None = None, activation: Activation | None = None
    ) -> CompactMatrix:
        return CompactMatrix(tuple(map(self._hold, parts)), bias, activation)

    def sample(self, logits: Tensor, params: SamplingTensors, token_ids: Tensor, logprobs: Tensor) -> None:
        for start in range(0, len(logits), _ROWS_PER_SORT):
            rows = slice(start, start + _ROWS_PER_SORT)
            some = SamplingTensors(params.settings[rows], params.noise_keys[rows], params.any_sampled)
            super().sample(logits[rows], some, token_ids[rows], logprobs[rows])

    def _hold(self, part: WeightRows) -> _Part:
        if not part.block_format:
            return _Part(stack_dense([part], self.dtype, self.device))
        row_bytes = bytes_of(part.block_format, part.held_columns)
        data = torch.empty(part.rows, row_bytes, dtype=torch.uint8, device=self.device)
        for start, piece in part.pieces():
            data[start : start + len(piece)] = piece
        places = None if part.order is None else part.order.argsort()[-part.columns :].to(self.device)
        return _Part(data, part.block_format, places)
