"""A view of two matrices as one, the second below the first."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tgi_backends.checkpoints.sources.stored import StoredTensor


@dataclass(frozen=True)
class Joined(StoredTensor):
    top: StoredTensor
    bottom: StoredTensor

    def _read(self, rows: range, columns: range) -> np.ndarray:
        seam = self.top.shape[0]
        if rows.stop <= seam:
            return self.top.read(rows.start, rows.stop, columns)
        lower = self.bottom.read(max(rows.start - seam, 0), rows.stop - seam, columns)
        return lower if rows.start >= seam else np.concatenate([self.top.read(rows.start, seam, columns), lower])


def join_rows(stored: Mapping[str, StoredTensor], continued: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Two that do not fit together stay apart, which verification then reports."""
    tensors = dict(stored)
    for name, rest in continued.items():
        top, bottom = tensors.get(name), tensors.get(rest)
        if top and bottom and top.dtype == bottom.dtype and top.shape[1:] == bottom.shape[1:] == (top.columns,):
            tensors[name] = Joined((top.shape[0] + bottom.shape[0], top.columns), top.dtype, top, tensors.pop(rest))
    return tensors
