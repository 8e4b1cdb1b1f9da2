"""GGUF's types that no kernel takes, rewritten as they are read into block formats that kernels do take.

A repacking takes and gives one block in each row. In between, a block is a column, and its codes are handled eight at a
time as the bytes of 64-bit words, which makes numpy several times faster.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.sources.stored import SIZES, StoredTensor, bytes_of

_EACH_BYTE = 0x0101010101010101


@dataclass(frozen=True)
class Repacked(StoredTensor):
    stored: StoredTensor

    def _read(self, rows: range, columns: range) -> np.ndarray:
        if not rows or not columns:
            return np.empty((len(rows), bytes_of(self.dtype, len(columns))), np.uint8)
        # A stored block may become several, of which only some are wanted.
        size, length = SIZES[self.stored.dtype]
        covering = range(columns.start // size * size, -(-columns.stop // size) * size)
        blocks = self.stored.read(rows.start, rows.stop, covering).reshape(-1, length)
        with np.errstate(all="ignore"):  # a damaged scale stays not finite
            held = _REPACKINGS[self.stored.dtype][1](blocks).reshape(len(rows), -1)
        first = bytes_of(self.dtype, columns.start - covering.start)
        return np.ascontiguousarray(held[:, first : first + bytes_of(self.dtype, len(columns))])


def for_kernels(tensor: StoredTensor) -> StoredTensor:
    return Repacked(tensor.shape, _REPACKINGS[tensor.dtype][0], tensor) if tensor.dtype in _REPACKINGS else tensor


def _field(blocks: np.ndarray, start: int, stop: int, dtype: str = "u1") -> np.ndarray:
    """Those bytes of each block, as a column."""
    return np.ascontiguousarray(blocks[:, start:stop].view(dtype).T)


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return _field(blocks, at, at + 2, "f2").astype(np.float32)


def _join(*fields: np.ndarray) -> np.ndarray:
    """Blocks, from the columns of their fields."""
    return np.concatenate([field.reshape(-1, field.shape[-1]).T.copy().view(np.uint8) for field in fields], axis=1)


def _spread(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold `run` values in their lowest `bits`, the next `run` in the bits above, and so on."""
    runs = packed.reshape(-1, 1, run // packed.itemsize, packed.shape[1])
    values = runs >> np.arange(0, 8, bits, dtype=packed.dtype)[:, None, None]
    values &= ((1 << bits) - 1) * (_EACH_BYTE if packed.itemsize > 1 else 1)
    return values.reshape(-1, packed.shape[1])


def _signed_scales(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low | high << 4).view(np.int8) - 32


def _as_q6_k(codes: np.ndarray, scales: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """A weight is `factor x scale x (code - 32)`, with a scale for every 16."""
    quarters = codes.reshape(2, 4, 4, -1)  # of each half of the block
    low, high = quarters & 15 * _EACH_BYTE, quarters >> 4 & 3 * _EACH_BYTE
    high = high[:, 0] | high[:, 1] << 2 | high[:, 2] << 4 | high[:, 3] << 6
    return _join(low[:, :2] | low[:, 2:] << 4, high, scales.astype(np.int8), factors.astype(np.float16))


def _q2_k(blocks: np.ndarray) -> np.ndarray:
    """Not exact: no format has a minimum for every 16 weights. Their four levels are each rounded to six bits."""
    packed = _field(blocks, 0, 16)
    steps, depths = _half(blocks, 80) * (packed & 15), _half(blocks, 82) * (packed >> 4)
    levels = [steps * code - depths for code in range(4)]
    finest = np.maximum(abs(levels[0]), abs(levels[3])) / 31
    # Factors and scales are rounded up, so that no level falls outside the codes.
    least = finest.max(axis=0, keepdims=True) / 127
    nearest = least.astype(np.float16)
    factors = np.where(nearest > least, nearest, np.nextafter(nearest, np.float16(np.inf))).astype(np.float32)
    scales = np.ceil(finest / factors).clip(1, 127)
    # A mask for each old code has 1 in the bytes of the weights with that code, and is multiplied by the new code.
    old = _spread(_field(blocks, 16, 80, "u8"), 2, 32).reshape(16, 2, -1)
    odd, upper = old & _EACH_BYTE, old >> 1 & _EACH_BYTE
    a, b, c, d = ((level / (scales * factors) + 32.5).astype(np.uint8)[:, None] for level in levels)
    both = odd & upper
    codes = ((odd | upper) ^ _EACH_BYTE) * a | (odd ^ both) * b | (upper ^ both) * c | both * d
    return _as_q6_k(codes, scales, factors)


def _q3_k(blocks: np.ndarray) -> np.ndarray:
    words = _field(blocks, 0, 96, "u8")
    codes = _spread(words[4:], 2, 32) | _spread(words[:4], 1, 32) << 2  # zero is 4
    scales = _signed_scales(_spread(_field(blocks, 96, 104), 4, 8), _spread(_field(blocks, 104, 108), 2, 4))
    return _as_q6_k(codes + 28 * _EACH_BYTE, scales, _half(blocks, 108))


def _iq4_nl(blocks: np.ndarray) -> np.ndarray:
    return np.concatenate([_join(_half(blocks, 0)), blocks[:, 2:]], axis=1)


def _iq4_xs(blocks: np.ndarray) -> np.ndarray:
    steps = _signed_scales(_spread(_field(blocks, 4, 8), 4, 1), _spread(_field(blocks, 2, 4), 2, 1))
    scales = (_half(blocks, 0) * steps).T.reshape(-1, 1).copy().view(np.uint8)
    return np.concatenate([scales, blocks[:, 8:].reshape(-1, 16)], axis=1)


_REPACKINGS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "Q2_K": ("Q6_K", _q2_k),
    "Q3_K": ("Q6_K", _q3_k),
    "IQ4_NL": ("IQ4_G32", _iq4_nl),
    "IQ4_XS": ("IQ4_G32", _iq4_xs),
}
