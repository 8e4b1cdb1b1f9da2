"""A matrix that a checkpoint stores quantised, and its repacking into the block formats that our kernels take.

A code is one weight's quantised value. A group is the weights of a row that share a scale and a zero point.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tgi_backends.checkpoints.sources.stored import CODE_TABLES, GROUP_FORMATS, PLAIN_TYPES, SIZES, StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import FETCH_AGAIN

_NUMPY_TYPES = {**PLAIN_TYPES, "F32": "f4", "F16": "f2", "BF16": "u2"}
# GPTQ and AWQ store a matrix transposed, so reading a few of its rows passes over all of it. So rows are repacked a
# large stripe at a time, and handed out from that.
_WEIGHTS_PER_STRIPE = 1 << 24


def read_values(tensor: StoredTensor, rows: range | None = None, columns: range | None = None) -> np.ndarray:
    """Part of a tensor as a matrix of numbers. A vector is one column, and FP8 stays as its bytes."""
    rows = range(tensor.size // tensor.columns) if rows is None else rows
    values = tensor.read(rows.start, rows.stop, columns).view(_NUMPY_TYPES[tensor.dtype])
    return (values.astype(np.uint32) << 16).view(np.float32) if tensor.dtype == "BF16" else values


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def words_around(codes: range, bits: int) -> tuple[range, slice]:
    """The int32 words that hold those codes, and where the codes are once the words are split."""
    first, skipped = divmod(codes.start, 32 // bits)
    return range(first, words_for(codes.stop, bits)), slice(skipped, skipped + len(codes))


def split_words(words: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned codes in each row of int32 words, lowest bits first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return pairs if bits == 8 else split_bytes(pairs)


def split_bytes(pairs: np.ndarray) -> np.ndarray:
    """The two 4-bit codes in each byte of each row, low bits first."""
    spread = pairs.astype(np.uint16)
    spread |= spread << 4
    spread &= 0x0F0F
    return spread.view(np.uint8)


@dataclass(frozen=True)
class CodedTensor(StoredTensor):
    """A weight is `scale x (code - zero point)`. `dtype` is INT4, INT8 or FP8, and `read` gives a byte for each code.

    Integer codes and zero points are unsigned. A group is `group_size` neighbours, unless `group_index` says otherwise.
    `dtype` may also be one of `CODE_TABLES`. Those and FP8 have no use for zero points.
    """

    name: str
    group_size: int
    group_index: StoredTensor | None

    @property
    def bits(self) -> int:
        return 4 if self.dtype in ("INT4", *CODE_TABLES) else 8

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    @property
    def block_size(self) -> int:
        """Ranks that divide the columns at multiples of this need no padding."""
        return max(size for size in (1, *self.formats().values()) if self.group_size % size == 0)

    @abstractmethod
    def factors(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """The scales and the zero points of those rows, each `[rows, groups]`."""

    @cached_property
    def scattered_groups(self) -> np.ndarray | None:
        """Each column's group, or None if groups are runs of neighbours. GPTQ's act-order scatters them."""
        if self.group_index is None:
            return None
        groups = read_values(self.group_index).ravel()
        unset = groups.min() == groups.max() <= 0  # some tools save the buffer without filling it
        if unset or np.array_equal(groups, np.arange(self.columns) // self.group_size):
            return None
        if groups.min() < 0 or groups.max() >= self.groups:
            raise LoadError(f"The g_idx of {self.name} names groups that it does not have. {FETCH_AGAIN}")
        return groups

    def formats(self) -> dict[str, int]:
        """The block formats that can hold this kind of code, with their block sizes."""
        return {name: size for name, (kind, size) in GROUP_FORMATS.items() if kind == self.dtype}


class CodedSlice:
    """Some rows and columns of a `CodedTensor`, read as blocks of `dtype`. It has the attributes of a `TensorSlice`.

    The columns are sorted by group and each group is padded to whole blocks, so a block has one scale.
    """

    def __init__(self, tensor: CodedTensor, rows: range, columns: range) -> None:
        self._tensor, self._rows, self._columns = tensor, rows, columns
        scattered = tensor.scattered_groups
        groups = (np.arange(tensor.columns) // tensor.group_size if scattered is None else scattered)[as_slice(columns)]
        counts, formats = np.bincount(groups), tensor.formats()
        if scattered is not None and len(columns) < tensor.columns:
            # A rank gets any number of each group's columns. The smallest block pads least, and suits every expert.
            self.dtype = min(formats, key=formats.__getitem__)
        else:
            self.dtype = min(formats, key=lambda name: (-(-counts // formats[name])).sum() * SIZES[name][1])
        size = formats[self.dtype]
        blocks = -(-counts // size)
        self._block_groups = np.repeat(np.arange(len(counts)), blocks)
        self.rows, self.columns, self.used_columns = len(rows), len(columns), range(len(columns))
        self.held_as, self.held_columns = self.dtype, len(self._block_groups) * size
        self.order: np.ndarray | None = None
        if scattered is not None or self.held_columns != self.columns:
            padding = blocks * size - counts
            places = np.arange(self.columns) + np.repeat(padding.cumsum() - padding, counts)
            self.order = np.full(self.held_columns, -1, np.int32)
            self.order[places] = groups.argsort(kind="stable")
        self._stripe: tuple[range, np.ndarray] | None = None

    def read(self, start: int, stop: int) -> np.ndarray:
        """A fresh uint8 array of those rows."""
        if self._stripe is None or start not in self._stripe[0] or stop > self._stripe[0].stop:
            ahead = min(max(stop, start + _WEIGHTS_PER_STRIPE // self._tensor.columns), self.rows)
            self._stripe = range(start, ahead), self._repack(self._rows[start:ahead])
        span, blocks = self._stripe
        if stop == span.stop:
            self._stripe = None
        return blocks[start - span.start : stop - span.start].copy()

    def _repack(self, rows: range) -> np.ndarray:
        tensor = self._tensor
        codes = tensor.read(rows.start, rows.stop, self._columns)
        if self.order is not None:
            codes = codes.take(self.order, axis=1)  # padding is multiplied by zero, so any code will do
        codes = codes.reshape(len(rows), len(self._block_groups), -1)
        scales, zeros = (factor[:, self._block_groups, None] for factor in tensor.factors(rows))
        fields = [scales.astype(np.float32, order="C").view(np.uint8)]
        if tensor.bits == 4:  # as in Q4_0, byte i holds codes i and i + 16 of each 32
            halves = np.ascontiguousarray(codes).view(np.uint64).reshape(*codes.shape[:2], -1, 2, 2)
            codes = (halves[..., 0, :] | halves[..., 1, :] << 4).view(np.uint8).reshape(*codes.shape[:2], -1)
        elif tensor.dtype == "INT8":
            codes, zeros = codes ^ 0x80, zeros.astype(np.int16) - 128
        if tensor.dtype in ("INT4", "INT8"):
            fields.append(zeros.astype(np.float16, order="C").view(np.uint8))
        return np.concatenate([*fields, codes], axis=2).reshape(len(rows), -1)
