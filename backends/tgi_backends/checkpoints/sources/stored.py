"""A tensor whose rows can be read without reading the rest."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import FETCH_AGAIN

# The stored types that the kernels compute with: (weights, bytes) of one block.
BLOCKS = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}
# Our own block formats, for weights that GGUF's cannot hold exactly: (kind of code, weights) of one block.
# A block is a float32 scale, for integers a float16 zero point, and the codes; a weight is scale x (code - zero point).
# Integer codes lie as in Q4_0 and Q8_0, and FP8 is E4M3.
GROUP_FORMATS = {
    f"{kind}_G{size}": (kind, size)
    for kind, sizes in {"INT4": (32, 64, 128), "INT8": (32, 128), "FP8": (32, 128)}.items()
    for size in sizes
}
# The other types that quantised checkpoints are made of, as safetensors and torch name them, and as numpy reads them.
PLAIN_TYPES = {
    **dict.fromkeys(("I8", "int8"), "i1"),
    **dict.fromkeys(("I16", "int16"), "i2"),
    **dict.fromkeys(("I32", "int32"), "i4"),
    **dict.fromkeys(("I64", "int64"), "i8"),
    **dict.fromkeys(("F8_E4M3", "float8_e4m3fn"), "u1"),
}
SIZES = {
    **BLOCKS,
    **{name: (1, np.dtype(code).itemsize) for name, code in PLAIN_TYPES.items()},
    **{
        name: (size, {"INT4": 6 + size // 2, "INT8": 6 + size, "FP8": 4 + size}[kind])
        for name, (kind, size) in GROUP_FORMATS.items()
    },
}
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_BYTES_PER_READ = 4 << 20


def bytes_of(dtype: str, weights: int) -> int:
    block, size = SIZES[dtype]
    return weights // block * size


@dataclass(frozen=True)
class StoredTensor(ABC):
    """Leading dimensions count as rows, and a vector is one column. `dtype` may be a type that we cannot use."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def row_bytes(self) -> int:
        return bytes_of(self.dtype, self.columns)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, stop: int, columns: range | None = None) -> np.ndarray:
        """Those rows as a fresh uint8 matrix. `columns` narrows them, and must cover whole blocks."""
        return self._read(range(start, stop), range(self.columns) if columns is None else columns)

    @abstractmethod
    def _read(self, rows: range, columns: range) -> np.ndarray: ...


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    path: Path
    offset: int

    def _read(self, rows: range, columns: range) -> np.ndarray:
        first, last = bytes_of(self.dtype, columns.start), bytes_of(self.dtype, columns.stop)
        part = np.empty((len(rows), last - first), np.uint8)
        # Mapped pages count as this process's memory, so only a few megabytes are mapped at a time.
        step = max(_BYTES_PER_READ // self.row_bytes, 1)
        for done in range(0, len(rows) if columns else 0, step):
            shape = len(rows[done : done + step]), self.row_bytes
            try:
                mapped = np.memmap(self.path, np.uint8, "r", self.offset + rows[done] * self.row_bytes, shape)
            except (OSError, ValueError) as error:
                raise LoadError(f"{self.path} can no longer be read: {error}. {FETCH_AGAIN}") from None
            part[done : done + step] = mapped[:, first:last]
        return part


def require_length(path: Path, length: int, needed: int) -> None:
    if length < needed:
        raise LoadError(f"{path} is cut short: it has {length:,} bytes and needs {needed:,}. {FETCH_AGAIN}")


def corrupt_header(path: Path, detail: str) -> LoadError:
    return LoadError(f"{path} has a corrupt header: {detail}. {FETCH_AGAIN}")
