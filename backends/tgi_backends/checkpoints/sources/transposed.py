"""A view of a tensor that is stored `[inputs, outputs]`, as GPT-2's are, in the usual `[outputs, inputs]`."""

from dataclasses import dataclass, field

import numpy as np

from tgi_backends.checkpoints.sources.stored import StoredTensor, bytes_of

# Transposing this many stored rows at a time keeps them in the processor's cache.
_TILE = 64


@dataclass(frozen=True)
class Transposed(StoredTensor):
    """`stored` with its last two dimensions swapped. Its type must be a plain one, not one of quantised blocks."""

    shape: tuple[int, ...] = field(init=False)
    dtype: str = field(init=False)
    stored: StoredTensor

    def __post_init__(self) -> None:
        shape = self.stored.shape
        object.__setattr__(self, "shape", shape[:-2] + shape[-2:][::-1])
        object.__setattr__(self, "dtype", self.stored.dtype)

    def _read(self, rows: range, columns: range) -> np.ndarray:
        if len(self.shape) < 2:
            return self.stored.read(rows.start, rows.stop, columns)
        height, width = self.shape[-2:]
        part = np.empty((len(rows), len(columns)), f"u{bytes_of(self.dtype, 1)}")
        for matrix in range(rows.start // height, -(-rows.stop // height)):
            top = matrix * height
            first, last = max(rows.start, top), min(rows.stop, top + height)
            band = self.stored.read(
                matrix * width + columns.start, matrix * width + columns.stop, range(first - top, last - top)
            ).view(part.dtype)
            for column in range(0, len(columns), _TILE):
                part[first - rows.start : last - rows.start, column : column + _TILE] = band[column : column + _TILE].T
        return part.view(np.uint8)
