"""One rank's part of one weight."""

from typing import Any, TypeVar, cast

import numpy as np

from tgi_backends.checkpoints.sources.stored import SIZES, StoredTensor
from tgi_backends.specs.weights import Axis, Share, WeightSpec

Slice = TypeVar("Slice")


def spans_of(spec: WeightSpec, share: Share, head_dim: int) -> tuple[range, range]:
    """A rank's rows and columns of the tensor that stores a weight. See also `own_rows`."""
    head_dim = spec.head_dim or head_dim
    rows = _span(share, spec.rows_by, spec.shape[0], head_dim)
    columns = _span(share, spec.columns_by, spec.shape[-1] if len(spec.shape) > 1 else 1, head_dim)
    return range(_stored_row(spec, rows.start), _stored_row(spec, rows.stop - 1) + 1), columns


def own_rows(part: Slice, spec: WeightSpec, share: Share, head_dim: int) -> Slice:
    """A slice of `spans_of`, without the rows of other weights that lie between this one's."""
    if not spec.stride:
        return part
    rows = _stored_row(spec, np.array(_span(share, spec.rows_by, spec.shape[0], spec.head_dim or head_dim)))
    return cast(Slice, _SomeRows(part, rows - rows[0]))


def _span(share: Share, axis: Axis | None, size: int, head_dim: int) -> range:
    if axis is None:
        return range(size)
    part, unit = getattr(share, axis), head_dim if axis in ("heads", "kv_heads") else 1
    return range(part.start * unit, part.stop * unit)


def _stored_row(spec: WeightSpec, row: Any) -> Any:
    return spec.first_row + (row // spec.run * spec.stride + row % spec.run if spec.stride else row)


class _SomeRows:
    def __init__(self, whole: Any, picks: np.ndarray) -> None:
        self._whole, self._picks = whole, picks
        self.rows = len(picks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def read(self, start: int, stop: int) -> np.ndarray:
        picks = self._picks[start:stop]
        return self._whole.read(int(picks[0]), int(picks[-1]) + 1)[picks - picks[0]]


class TensorSlice:
    """This rank's `[rows, columns]` of a weight, of type `dtype`; a vector is one column.

    Quantised weights come in blocks of neighbouring columns, and a rank's share may begin or end inside one. The whole
    block is then read, and `used_columns` says which of the columns are this rank's.

    `held_as` is the block format that a float weight is quantised to as it loads. Whole blocks are read for that too,
    so that it rounds the same on any number of ranks. Of those `held_columns`, `order` numbers the ones that are this
    rank's, and has -1 for the others. An expert's stored blocks get an `order` too, since its input cannot be padded.
    """

    def __init__(
        self, tensor: StoredTensor, spec: WeightSpec, share: Share, head_dim: int, held_as: str | None = None
    ) -> None:
        rows, columns = spans_of(spec, share, head_dim)
        self.held_as = held_as or tensor.dtype
        block = SIZES[self.held_as][0]
        first, last = columns.start // block * block, -(-columns.stop // block) * block
        self.dtype = tensor.dtype
        self.rows = len(rows)
        self.columns = self.held_columns = last - first
        self.used_columns = range(columns.start - first, columns.stop - first)
        self.order: np.ndarray | None = None
        if (held_as or spec.columns_by == "expert") and len(columns) < self.held_columns:
            self.order = np.full(self.held_columns, -1, np.int32)
            self.order[columns.start - first : columns.stop - first] = np.arange(len(columns))
            self.columns, self.used_columns = len(columns), range(len(columns))
        self._tensor = tensor
        self._first_row = rows.start
        self._stored_columns = range(first, min(last, tensor.columns))
        self._paired_head = head_dim if spec.paired_rows else 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """A fresh uint8 array of those rows."""
        if not 0 <= start <= stop <= self.rows:
            raise IndexError(f"rows {start} to {stop} of {self.rows}")
        if not (size := self._paired_head):
            return self._read_stored(start, stop)
        # llama.cpp interleaves the two halves of each query and key head. This puts them back.
        first = start // size * size
        heads = self._read_stored(first, -(-stop // size) * size)
        head, channel = np.divmod(np.arange(start - first, stop - first), size)
        half, pair = np.divmod(channel, size // 2)
        return heads[head * size + 2 * pair + half]

    def _read_stored(self, start: int, stop: int) -> np.ndarray:
        return self._tensor.read(self._first_row + start, self._first_row + stop, self._stored_columns)
