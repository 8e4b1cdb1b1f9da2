"""MXFP4 as gpt-oss stores its experts: blocks of 32 four-bit floats, each beside one byte of exponent."""

from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.quantised.coded import CodedTensor, as_slice, read_values, split_bytes
from tgi_backends.checkpoints.quantised.parts import UNSIGNED_BYTES, Parts
from tgi_backends.checkpoints.sources.stored import StoredTensor

PARTS = ("blocks", "scales")
_BLOCK = 32


@dataclass(frozen=True)
class Mxfp4Tensor(CodedTensor):
    blocks: StoredTensor  # [experts, outputs, groups, 16], with the first of each two codes in a byte's low bits
    exponents: StoredTensor

    def _read(self, rows: range, columns: range) -> np.ndarray:
        pairs = self.blocks.read(rows.start * self.groups, rows.stop * self.groups)
        return split_bytes(pairs).reshape(len(rows), self.groups * _BLOCK)[:, as_slice(columns)]

    def factors(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        # The byte is a float32's exponent. The least, 2^-127, so becomes 0, which spares a CPU slow subnormal numbers.
        scales = (read_values(self.exponents, rows).astype(np.uint32) << 23).view(np.float32)
        return scales, np.zeros_like(scales)


def find(parts: Parts) -> CodedTensor | None:
    if not parts.has("blocks"):
        return None
    groups = (*parts.shape[:-1], -(-parts.columns // _BLOCK))
    blocks = parts.get("blocks", UNSIGNED_BYTES, (*groups, _BLOCK // 2))
    exponents = parts.get("scales", UNSIGNED_BYTES, groups)
    return Mxfp4Tensor(parts.shape, "MXFP4", parts.stem, _BLOCK, None, blocks, exponents)
