"""A view of a tensor under another shape."""

from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.sources.stored import StoredTensor


@dataclass(frozen=True)
class Reshaped(StoredTensor):
    """It either has the columns of `stored`, or is a vector."""

    stored: StoredTensor

    def _read(self, rows: range, columns: range) -> np.ndarray:
        width = self.stored.columns
        if width == self.columns:
            return self.stored.read(rows.start, rows.stop, columns)
        first, skipped = divmod(rows.start, width)
        return self.stored.read(first, -(-rows.stop // width)).reshape(-1, self.row_bytes)[skipped:][: len(rows)]


def reshaped(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """`stored` itself if the shape does not fit it, which verification then reports."""
    fits = stored.size == np.prod(shape) and (len(shape) == 1 or shape[-1] == stored.columns)
    return Reshaped(shape, stored.dtype, stored) if fits else stored
