"""Random inputs for the self-check. They are the same for every implementation, and exact in every float type."""

from typing import Any

import torch
from torch import Tensor

from tgi_backends.checkpoints.sources.stored import GROUP_FORMATS, SIZES
from tgi_backends.ops.interface import Ops, WeightRows
from tgi_backends.ops.usage import MatrixUse
from tgi_backends.ops.widening import widen

# The bytes of a GGUF block that hold its float16 factors (a scale, and perhaps a minimum), if not the first two.
_FACTOR_BYTES = {**dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)), "Q6_K": slice(208, 210)}
# A minimum of this many times the scale centres the weights on zero. Otherwise their mean would hide a kernel's errors.
_CENTRING = {"Q4_1": -7.5, "Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5}
_PADDING = 256  # columns; a whole block of any format


class Samples:
    def __init__(self, ops: Ops[Any, Any]) -> None:
        self._ops = ops
        self._generator = torch.Generator().manual_seed(0)

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).bfloat16().float()

    def floats(self, *shape: int) -> Tensor:
        return self.on_host(*shape).to(self._ops.device)

    def activations(self, rows: int, columns: int) -> Tensor:
        return self.floats(rows, columns).to(self._ops.activation_dtype)

    def integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

    def permutation(self, size: int) -> Tensor:
        """On the host."""
        return torch.randperm(size, generator=self._generator, dtype=torch.int32)

    def order(self, use: MatrixUse, columns: int) -> Tensor | None:
        """Shuffled columns among padding, if `use` has an order."""
        return (self.permutation(columns + _PADDING) - _PADDING).clamp_min(-1) if use.reordered else None

    def weight(self, use: MatrixUse, rows: int, columns: int, order: Tensor | None) -> WeightRows:
        """A random matrix whose outputs are about as large as its inputs."""
        if use.block_format:
            held_columns = columns if order is None else len(order)
            held = self._blocks(use.block_format, rows, held_columns, columns**-0.5, use.one_scale_per_row)
        else:
            held = (self.on_host(rows, columns) * columns**-0.5).bfloat16()
        return WeightRows(rows, columns, lambda start, stop: held[start:stop], use.block_format, order)

    def _blocks(self, name: str, rows: int, columns: int, magnitude: float, one_scale_per_row: bool) -> Tensor:
        """Random codes under random scales."""
        size, length = SIZES[name]
        count = rows * columns // size
        blocks = torch.randint(256, (count, length), generator=self._generator, dtype=torch.uint8)
        place, dtype = _FACTOR_BYTES.get(name, slice(0, 2)), torch.float16
        if name in GROUP_FORMATS:
            place, dtype = slice(0, 4), torch.float32
            if name.startswith("FP8"):
                blocks[:, 4:] = (64 * self.on_host(count, size)).to(torch.float8_e4m3fn).view(torch.uint8)
            elif name.startswith("INT"):
                zero_points = torch.randint(4, 12, (count, 1), generator=self._generator)
                blocks[:, 4:6] = zero_points.half().view(torch.uint8)
        factors = 0.5 + torch.rand(count, (place.stop - place.start) // dtype.itemsize, generator=self._generator)
        if one_scale_per_row:
            factors = factors[:rows].repeat_interleave(count // rows, dim=0)
        factors[:, 1:] *= _CENTRING.get(name, 1)
        blocks[:, place] = factors.to(dtype).view(torch.uint8)
        factors *= magnitude / widen(blocks, name).square().mean().sqrt()
        blocks[:, place] = factors.to(dtype).view(torch.uint8)
        return blocks.view(rows, -1)
