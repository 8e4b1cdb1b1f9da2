"""The types that weights are stored in, and a tensor of which any part can be read without the rest."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

# The types that the kernels compute with, by their GGUF names: (weights, bytes) of one block. A block is the run of a
# row's weights that share a scale.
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
# GGUF's types that become one of the kernels' as they are read.
REPACKED_BLOCKS = {"Q2_K": (256, 84), "Q3_K": (256, 110), "IQ4_NL": (32, 18), "IQ4_XS": (256, 136)}
GGUF_BLOCKS = BLOCKS | REPACKED_BLOCKS
# What the 16 codes stand for in the 4-bit kinds whose steps are uneven: bitsandbytes' two, the OCP's E2M1, and that of
# GGUF's IQ4_NL and IQ4_XS. `csrc/code_tables.h` repeats them.
CODE_TABLES: dict[str, tuple[float, ...]] = {
    "NF4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "FP4": tuple(sign * steps / 192 for sign in (1, -1) for steps in (0, 1, 128, 192, 64, 96, 32, 48)),
    "MXFP4": tuple(sign * halves / 2 for sign in (1, -1) for halves in (0, 1, 2, 3, 4, 6, 8, 12)),
    "IQ4": tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))),
}  # fmt: skip
# Our own block formats, for weights that GGUF's cannot hold exactly: (kind of code, weights) of one block.
# A block is a float32 scale, for integers a float16 zero point, and the codes; a weight is scale x (code - zero point).
# A code is one weight's quantised value. Integer codes are packed as in Q4_0 and Q8_0, and FP8 is E4M3.
# The kinds in `CODE_TABLES` are packed as in Q4_0 too, and their weight is scale x table[code].
_GROUP_SIZES = {"INT4": (32, 64, 128), "INT8": (32, 128), "FP8": (32, 128)}
_GROUP_SIZES |= {"NF4": (64,), "FP4": (64,), "MXFP4": (32,), "IQ4": (32,)}
GROUP_FORMATS = {f"{kind}_G{size}": (kind, size) for kind, sizes in _GROUP_SIZES.items() for size in sizes}
# The other types that quantised checkpoints are made of, as safetensors and torch name them, and as numpy reads them.
PLAIN_TYPES = {
    **dict.fromkeys(("I8", "int8"), "i1"),
    **dict.fromkeys(("U8", "uint8"), "B"),
    **dict.fromkeys(("I16", "int16"), "i2"),
    **dict.fromkeys(("I32", "int32"), "i4"),
    **dict.fromkeys(("I64", "int64"), "i8"),
    **dict.fromkeys(("F8_E4M3", "float8_e4m3fn"), "u1"),
}
# (weights, bytes) of one block, for all of the above.
SIZES = {
    **GGUF_BLOCKS,
    **{name: (1, np.dtype(code).itemsize) for name, code in PLAIN_TYPES.items()},
    **{
        name: (size, {"INT4": 6 + size // 2, "INT8": 6 + size, "FP8": 4 + size}.get(kind, 4 + size // 2))
        for name, (kind, size) in GROUP_FORMATS.items()
    },
}
FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def bytes_of(dtype: str, weights: int) -> int:
    block, size = SIZES[dtype]
    return weights // block * size


@dataclass(frozen=True)
class StoredTensor(ABC):
    """It is read as a matrix: leading dimensions count as rows, and a vector is one column.

    `dtype` is whatever the file says. Only a tensor whose type is in `SIZES` can be read.
    """

    shape: tuple[int, ...]
    dtype: str
    is_stand_in: ClassVar[bool] = False  # for one that is not downloaded yet, so that its values mean nothing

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
