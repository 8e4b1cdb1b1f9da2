"""Activations in E4M3, for the FP8 tensor cores. Each token has its own scale, so no token can change another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton.launch import ceil_div, fit_tile, power_of_two
from tgi_backends.ops.triton.rowwise import locate_tile
from tgi_backends.ops.triton.weights import Factor
from tgi_backends.ops.triton.workspace import Workspace

FIRST_CAPABILITY = 89


def takes_fp8(factor: Factor, dtype: torch.dtype) -> bool:
    """Whether to round the activations of a matmul that gives `dtype`. Logits, being float32, keep their digits."""
    return dtype != torch.float32 and all(
        weight.data.dtype == torch.float8_e4m3fn and weight.GROUP.value == factor.weight.GROUP.value
        for weight, _ in factor.halves()
    )


def quantise_rows(x: Tensor, workspace: Workspace) -> tuple[Tensor, Tensor]:
    """E4M3 codes, and each token's float32 scale."""
    count, width = x.shape
    codes = workspace.take("fp8 rows", torch.uint8, count, width).view(torch.float8_e4m3fn)
    scales = workspace.take("fp8 scales", torch.float32, count, 1)
    rows, columns = fit_tile(width, power_of_two(width), 1024)
    _quantise_rows[(ceil_div(count, rows),)](
        x, x.stride(0), codes, scales, count, width, rows, columns, num_warps=min(max(columns // 512, 4), 16)
    )
    return codes, scales


@triton.jit(do_not_specialize=["count"])
def _quantise_rows(
    x: tl.tensor,
    stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    values = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1)[:, None], 1e-20) / 448
    tl.store(scales + row, scale, row < count)
    values *= 1 / scale
    # Adding this and taking it away rounds to E4M3's digits, which Triton's interpreter gets wrong by itself.
    power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    carrier = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
    tl.store(codes + row * WIDTH + column, ((values + carrier) - carrier).to(tl.float8e4nv), inside)
