"""Row lookup in a dense or quantised matrix that may hold only a share of the vocabulary."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_backends.ops.triton.dequantise import load_weights
from tgi_backends.ops.triton.rowwise import locate_tile, tile_over
from tgi_backends.ops.triton.weights import Weight


def embed(token_ids: Tensor, weight: Weight, first_id: int, out: Tensor) -> None:
    grid, shape = tile_over(out if weight.order is None else weight.order[0].expand(len(out), -1))
    _embed[grid](token_ids, weight, first_id, weight.data.shape[0], out, out.stride(0), *shape)


@triton.jit(do_not_specialize=["token_ids", "first_id", "held", "count"])
def _embed(
    token_ids: tl.tensor,
    weight: Weight,
    first_id: tl.tensor,
    held: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = locate_tile(count, WIDTH, ROWS, COLUMNS)
    source = tl.reshape(tl.load(token_ids + row, row < count, 0), (ROWS,)).to(tl.int64) - first_id
    is_held = (source >= 0) & (source < held)
    tile = load_weights(weight, tl.where(is_held, source, 0), tl.program_id(1), WIDTH, COLUMNS)
    if weight.order is not None:
        column = tl.load(weight.order + column, column < WIDTH, -1)
        inside &= column >= 0
    tl.store(out + row * out_stride + column, tl.where(is_held[:, None], tile, 0.0), inside)
