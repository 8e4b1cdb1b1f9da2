"""One rank's part of one weight."""

import numpy as np

from tgi_backends.checkpoints.sources.stored import BLOCKS, StoredTensor, bytes_of
from tgi_backends.checkpoints.weights import Axis, Share, WeightSpec

_BYTES_PER_READ = 4 << 20


class TensorSlice:
    """`[rows, columns]` of type `dtype`; a vector is one column.

    A cut through quantised columns keeps the whole blocks that cover it; `used_columns` says which are this rank's.
    """

    def __init__(self, tensor: StoredTensor, spec: WeightSpec, share: Share, head_dim: int) -> None:
        def span(axis: Axis | None, size: int) -> range:
            if axis is None:
                return range(size)
            part, unit = getattr(share, axis), head_dim if axis in ("heads", "kv_heads") else 1
            return range(part.start * unit, part.stop * unit)

        rows, columns = span(spec.rows_by, spec.shape[0]), span(spec.columns_by, tensor.columns)
        block = BLOCKS[tensor.dtype][0]
        first, last = columns.start // block * block, -(-columns.stop // block) * block
        self.dtype = tensor.dtype
        self.rows = len(rows)
        self.columns = last - first
        self.used_columns = range(columns.start - first, columns.stop - first)
        self._tensor = tensor
        self._first_row = spec.first_row + rows.start
        self._bytes = slice(bytes_of(self.dtype, first), bytes_of(self.dtype, last))
        self._paired_head = head_dim if spec.paired_rows else 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """A fresh uint8 array of those rows."""
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"rows {start} to {stop} of {self.rows}")
        if not (size := self._paired_head):
            return self._read_stored(start, stop)
        first = start // size * size
        heads = self._read_stored(first, -(-stop // size) * size)
        head, channel = np.divmod(np.arange(start - first, stop - first), size)
        half, pair = np.divmod(channel, size // 2)
        return heads[head * size + 2 * pair + half]

    def _read_stored(self, start: int, stop: int) -> np.ndarray:
        start, stop = start + self._first_row, stop + self._first_row
        if self.columns == self._tensor.columns:
            return self._tensor.read(start, stop)
        rows = np.empty((stop - start, self._bytes.stop - self._bytes.start), np.uint8)
        step = max(_BYTES_PER_READ // self._tensor.row_bytes, 1)
        for row in range(start, stop, step):
            rows[row - start : row - start + step] = self._tensor.read(row, min(row + step, stop))[:, self._bytes]
        return rows
