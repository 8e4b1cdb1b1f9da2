"""How a matmul is cut into programs: best guesses, among which the tuner chooses."""

from typing import NamedTuple

import torch

from tgi_backends.ops.triton.launch import Gpu, ceil_div, power_of_two
from tgi_backends.ops.triton.weights import Factor

# Steps with about as many tokens share their kernels and the tuner's choice. The last class has no upper bound.
ROW_CLASSES = (1, 16, 32, 64, 128, 256, 1024)
MANY_ROWS = ROW_CLASSES[-1]
_MOST_SPLITS = 16


class Tiling(NamedTuple):
    rows: int
    outputs: int
    columns: int
    warps: int
    stages: int
    splits: int = 1  # the programs that share a tile, each taking some of the columns

    @property
    def can_split(self) -> bool:
        return self.rows <= 64


def row_class(count: int) -> int:
    return next((rows for rows in ROW_CLASSES if count <= rows), MANY_ROWS)


def has_tensor_cores(gpu: Gpu, dtype: torch.dtype) -> bool:
    """Whether `tl.dot` uses them. Before sm_80 Triton lowers it to plain multiply-adds."""
    return gpu.capability >= 80 and dtype != torch.float32


def choose_tiling(rows: int, width: int, factor: Factor, dtype: torch.dtype, gpu: Gpu) -> Tiling:
    """Few tokens are memory-bound and need long reads; many are compute-bound and need large tiles.

    `dtype` is that of the activations.
    """
    widest, halves = max(power_of_two(width), 32), factor.halves()
    if not has_tensor_cores(gpu, dtype):
        return Tiling(16, 64, min(64, widest), 8, 1) if rows <= 16 else Tiling(32, 64, 32, 8, 1)
    bits = max(weight.BITS.value or 16 for weight, _ in halves)
    tile_rows = min(max(power_of_two(rows), 16), 128 if rows >= MANY_ROWS else 64)
    is_fp8 = dtype == torch.float8_e4m3fn
    if tile_rows <= 32:
        outputs, columns, warps = 64, {4: 256 // len(halves), 16: 64}.get(bits, 128), 4
    else:
        # Four warps take 64 outputs. FP8 needs a second set of sums, and so all eight for its largest tile.
        outputs, columns = 128 // len(halves), 64 if bits == 16 or tile_rows > 64 else 128
        warps = 8 if is_fp8 and tile_rows > 64 else outputs // 16
    columns = factor.weight.GROUP.value if is_fp8 else min(columns, widest)
    # Two programs should fit on a multiprocessor, so that one multiplies while the other unpacks.
    stage_bytes = columns * (len(halves) * outputs * (bits + 1) // 8 + tile_rows * dtype.itemsize)
    return Tiling(tile_rows, outputs, columns, warps, min(max(gpu.shared_memory // 2 // stage_bytes, 3), 4))


def split(tiling: Tiling, row_tiles: int, outputs: int, width: int, programs: int) -> Tiling:
    """Split-K: share each tile among programs, about `programs` in all, each with two turns of its loop or more."""
    if not tiling.can_split:
        return tiling
    wanted = round(programs / (row_tiles * ceil_div(outputs, tiling.outputs)))
    return tiling._replace(splits=max(min(wanted, width // tiling.columns // 2, _MOST_SPLITS), 1))
