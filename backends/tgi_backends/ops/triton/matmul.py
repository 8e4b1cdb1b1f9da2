"""The ways to run a matmul, ours and torch's, and which of them the autotuner tries for each shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_backends.ops.reference import ACTIVATIONS, DenseMatrix
from tgi_backends.ops.triton import fp8, rowwise
from tgi_backends.ops.triton.dequantise import widen
from tgi_backends.ops.triton.launch import Gpu, ceil_div
from tgi_backends.ops.triton.matmul_kernels import multiply_row, multiply_rows
from tgi_backends.ops.triton.tiling import MANY_ROWS, Tiling, choose_tiling, has_tensor_cores, row_class, split
from tgi_backends.ops.triton.tuning import Trial, Tuner
from tgi_backends.ops.triton.weights import Factor, Weight, as_float32
from tgi_backends.ops.triton.workspace import Workspace

_WEIGHTS_WIDENED_AT_ONCE = 1 << 26
_WEIGHTS_CHECKED_AT_ONCE = 1 << 23
_PROGRAMS_PER_MULTIPROCESSOR = (2, 4, 1)

Candidate = Callable[[Tensor, Tensor], None]  # takes x and out


class _Layout(NamedTuple):
    """All that a compiled kernel assumes of `x` or `out`."""

    columns: int
    stride: int
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, rows: Tensor) -> "_Layout":
        return cls(rows.shape[1], rows.stride(0), int(rows.storage_offset()) % 16, rows.dtype)

    def allocate(self, rows: int, device: torch.device) -> Tensor:
        memory = torch.empty(self.offset + rows * self.stride + self.columns, dtype=self.dtype, device=device)
        return memory.as_strided((rows, self.columns), (self.stride, 1), self.offset)

    def __str__(self) -> str:
        return f"{self.columns}/{self.stride}+{self.offset} {str(self.dtype).removeprefix('torch.')}"


class _Offer(NamedTuple):
    shape: str
    candidates: dict[str, Candidate]  # the best guess first
    make_trial: Callable[[], Trial]


class Matmul:
    """Multiplies by one `Factor`, with the tuner's kernel for each shape.

    `dense` is the same memory as cuBLAS sees it, if nothing is quantised.
    """

    def __init__(self, factor: Factor, dense: DenseMatrix | None, gpu: Gpu, workspace: Workspace, tuner: Tuner) -> None:
        self.factor = factor
        self._dense = dense
        self._gpu = gpu
        self._workspace = workspace
        self._tuner = tuner
        self._offers: dict[tuple[int, _Layout, _Layout], _Offer] = {}

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if not len(x):
            return
        if (order := self.factor.weight.order) is not None:
            ordered = self._workspace.take("ordered", x.dtype, len(x), order.shape[1])
            rowwise.take_columns(x, order[0], ordered)
            x = ordered
        key = (row_class(len(x)), _Layout.of(x), _Layout.of(out))
        if key not in self._offers:
            self._offers[key] = self._offer(*key)
        shape, candidates, make_trial = self._offers[key]
        candidates[self._tuner.choose(shape, tuple(candidates), make_trial, key[0])](x, out)

    def _offer(self, rows: int, x: _Layout, out: _Layout) -> _Offer:
        candidates = self._list_candidates(rows, x, out)
        weights = " gating ".join(_describe(weight, bias) for weight, bias in self.factor.halves())
        shape = f"matmul of {rows} x {x} by {weights} into {out} {self.factor.ACTIVATION.value}".rstrip()
        return _Offer(shape, candidates, partial(self._make_trial, candidates, rows, x, out))

    def _list_candidates(self, rows: int, x: _Layout, out: _Layout) -> dict[str, Candidate]:
        """The first is the default. With `MANY_ROWS` it must need the most scratch memory, which warm-up reserves."""
        if fp8.takes_fp8(self.factor, out.dtype):
            tiles = self._list_tilings(rows, x.columns, out.columns, torch.float8_e4m3fn)
            scaled: dict[str, Candidate] = {"scaled_mm": self._run_scaled_mm} if self._suits_scaled_mm(out) else {}
            return scaled | tiles if rows == MANY_ROWS else tiles | scaled
        tiles = self._list_tilings(rows, x.columns, out.columns, x.dtype)
        row: dict[str, Candidate] = {"row": self._run_row} if rows == 1 else {}
        cublas: dict[str, Candidate] = {"cublas": self._run_cublas}
        is_fast = has_tensor_cores(self._gpu, x.dtype)
        if self._dense is not None:
            return row | cublas | (tiles if is_fast and rows <= 64 else {})
        if not is_fast:
            return row | tiles | cublas if rows <= 16 else cublas | (tiles if rows <= 64 else {})
        # Dequantising for cuBLAS moves several times the bytes, which only many tokens make up for.
        return cublas | tiles if rows == MANY_ROWS else tiles | row | (cublas if rows >= 64 else {})

    def _list_tilings(self, rows: int, width: int, outputs: int, dtype: torch.dtype) -> dict[str, Candidate]:
        """They differ only in their splits, so one compiled kernel serves them all."""
        whole = choose_tiling(rows, width, self.factor, dtype, self._gpu)
        tilings = [
            split(whole, ceil_div(rows, whole.rows), outputs, width, programs * self._gpu.multiprocessors)
            for programs in (_PROGRAMS_PER_MULTIPROCESSOR if rows < MANY_ROWS else (0,))
        ]
        return {f"tiles in {tiling.splits} splits": partial(self._run_tiles, tiling) for tiling in tilings}

    def _suits_scaled_mm(self, out: _Layout) -> bool:
        """Torch's FP8 matmul wants one scale in each weight row and no bias, and gives contiguous, aligned bfloat16."""
        is_plain = out.dtype == torch.bfloat16 and out.stride == out.columns and out.offset == out.columns % 16 == 0
        return is_plain and all(weight.row_scales is not None and bias is None for weight, bias in self.factor.halves())

    def _run_row(self, x: Tensor, out: Tensor) -> None:
        multiply_row(x, self.factor, out)

    def _run_tiles(self, tiling: Tiling, x: Tensor, out: Tensor) -> None:
        x, scales = fp8.quantise_rows(x, self._workspace) if fp8.takes_fp8(self.factor, out.dtype) else (x, None)
        multiply_rows(x, scales, self.factor, out, tiling, self._workspace)

    def _run_cublas(self, x: Tensor, out: Tensor) -> None:
        is_gated = self.factor.up is not None
        whole = self._workspace.take("gate and up", out.dtype, len(out), 2 * out.shape[1]) if is_gated else out
        targets = whole.split(out.shape[1], dim=1)
        if self._dense is not None:
            _multiply_dense(x, self._dense.weight, self._dense.bias, whole)
        else:
            for (weight, bias), target in zip(self.factor.halves(), targets, strict=True):
                self._multiply_widened(x, weight, bias, target)
        self._activate(targets, out)

    def _multiply_widened(self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
        for start, stop in _pieces(out.shape[1], x.shape[1], _WEIGHTS_WIDENED_AT_ONCE):
            widened = self._workspace.take("widened", x.dtype, stop - start, x.shape[1])
            widen(weight.take_rows(start, stop), widened)
            _multiply_dense(x, widened, None if bias is None else bias[start:stop], out[:, start:stop])

    def _run_scaled_mm(self, x: Tensor, out: Tensor) -> None:
        codes, scales = fp8.quantise_rows(x, self._workspace)
        is_gated = self.factor.up is not None
        targets = self._workspace.take("gate and up", out.dtype, 2, *out.shape).unbind() if is_gated else (out,)
        for (weight, _), target in zip(self.factor.halves(), targets, strict=True):
            assert weight.row_scales is not None
            # The public `functional.scaled_mm` has no `out`.
            torch._scaled_mm(codes, weight.data.T, scales, weight.row_scales[None], out_dtype=out.dtype, out=target)
        self._activate(targets, out)

    def _activate(self, halves: Sequence[Tensor], out: Tensor) -> None:
        """Torch's matmuls leave this to a second kernel."""
        if activation := self.factor.ACTIVATION.value:
            rowwise.activate(halves, activation, out)

    def _make_trial(self, candidates: dict[str, Candidate], rows: int, x_layout: _Layout, layout: _Layout) -> Trial:
        device = self.factor.weight.data.device
        x, out = x_layout.allocate(rows, device), layout.allocate(rows, device)
        x.copy_(torch.randn(x.shape, device=device, generator=torch.Generator(device).manual_seed(0)))
        results = [_multiply_plainly(x.float(), weight, bias) for weight, bias in self.factor.halves()]
        if activation := self.factor.ACTIVATION.value:
            results[0] = ACTIVATIONS[activation](results[0])
        expected = results[0] if self.factor.up is None else results[0] * results[1]

        def run(name: str) -> Tensor:
            candidates[name](x, out)
            return out

        # E4M3 keeps four significant bits of each activation.
        return Trial(run, expected, 0.1) if fp8.takes_fp8(self.factor, out.dtype) else Trial(run, expected)


def _describe(weight: Weight, bias: Tensor | None) -> str:
    kind = "fp8" if weight.FP8.value else weight.TABLE.value or f"int{weight.BITS.value}"
    words = ["floats" if weight.scales is None else f"{kind} in groups of {weight.GROUP.value}"]
    extras = {"offsets": weight.OFFSETS.value, "row scales": weight.row_scales is not None, "bias": bias is not None}
    return ", ".join(words + [name for name, is_there in extras.items() if is_there])


def _pieces(outputs: int, width: int, weights: int) -> list[tuple[int, int]]:
    """Ranges of rows with about so many `weights`. They start at multiples of 128, which keeps every tensor aligned."""
    size = max(weights // width // 128, 1) * 128
    return [(start, min(start + size, outputs)) for start in range(0, outputs, size)]


def _multiply_plainly(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    pieces = _pieces(len(weight.data), x.shape[1], _WEIGHTS_CHECKED_AT_ONCE)
    result = torch.cat([x @ as_float32(weight.take_rows(*piece)).T for piece in pieces], dim=1)
    return result if bias is None else result.add_(bias)


def _multiply_dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if out.dtype == x.dtype:
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
        return
    if x.is_cpu:  # only cuBLAS gives float32 from 16 bits
        torch.mm(x.float(), weight.T.float(), out=out)
    else:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    if bias is not None:
        out += bias
