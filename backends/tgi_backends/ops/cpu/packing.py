"""Repacks weights into panels, the strips of outputs that the C++ matmuls read in order (see `csrc/formats.h`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from tgi_backends.checkpoints.sources.stored import BLOCKS, GROUP_FORMATS, SIZES, bytes_of
from tgi_backends.ops.cpu import _kernels
from tgi_backends.ops.cpu.memory import Arena
from tgi_backends.ops.cpu.program import OpCode, Program
from tgi_backends.ops.interface import ExpertBiases, WeightRows
from tgi_backends.specs.model import Activation, ClampedSwiglu

# In the order of the C++ `Format`.
_FORMATS = [*BLOCKS, *GROUP_FORMATS, "Int16"]
_FLOAT_FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# In the order of the C++ `Activation`.
ACTIVATIONS: list[Activation | None] = [None, "silu", "gelu", "gelu_tanh", "relu"]
_NO_PANELS = (0,) * 10


class _Ending(IntEnum):
    """A matmul's epilogue, as in `csrc/ops.h`."""

    STORE = 0
    GATED_PAIR = 1
    GATED_BY_OUT = 2


@dataclass(frozen=True)
class PackedMatrix:
    outputs: int
    inputs: int
    parts: int
    fields: tuple[int, ...]  # one C++ `Panels` for each part
    tensors: tuple[Tensor, ...]  # what the fields point to


@dataclass(frozen=True)
class PackedExperts:
    matrices: PackedMatrix  # each expert's gate, up and down; the second is empty where it shares the gate's panels
    clamp: ClampedSwiglu | None


def _join(matrices: Sequence[PackedMatrix], outputs: int) -> PackedMatrix:
    fields = tuple(field for matrix in matrices for field in matrix.fields)
    tensors = tuple(tensor for matrix in matrices for tensor in matrix.tensors)
    return PackedMatrix(outputs, matrices[0].inputs, sum(matrix.parts for matrix in matrices), fields, tensors)


class Packer:
    def __init__(self, dtype: torch.dtype, lanes: int, execute: Callable[[Program], None], as_shorts: bool) -> None:
        """With `as_shorts`, floats are held as scaled 16-bit integers."""
        self._dtype = dtype
        self._given_dtype = torch.float32 if as_shorts else dtype
        self._as_shorts = as_shorts
        self._lanes = lanes
        self._execute = execute
        self._arena = Arena()

    def stack(self, parts: Sequence[WeightRows], bias: Tensor | None, activation: Activation | None) -> PackedMatrix:
        """Consecutive parts of the same layout are packed as one matrix."""
        matrices, first = [], 0
        for _, alike in groupby(parts, key=lambda part: part.layout):
            group = list(alike)
            stop = first + sum(part.rows for part in group)
            own_bias = None if bias is None else bias[first:stop]
            matrices.append(self._pack(group, own_bias, _Ending.STORE, activation, first))
            first = stop
        return _join(matrices, first)

    def by_head(self, weights: Tensor) -> PackedMatrix:
        heads, outputs, inputs = weights.shape

        def pack(head: int) -> PackedMatrix:
            rows = WeightRows(outputs, inputs, lambda start, stop: weights[head, start:stop])
            return self._pack([rows], None, _Ending.STORE, None, head * outputs)

        return replace(_join(list(map(pack, range(heads))), heads * outputs), inputs=heads * inputs)

    def gated(self, gate: WeightRows, up: WeightRows, bias: Tensor | None, activation: Activation) -> PackedMatrix:
        if gate.layout == up.layout:
            return self._pack([gate, up], bias, _Ending.GATED_PAIR, activation)
        gate_bias, up_bias = (None, None) if bias is None else bias.view(2, -1)
        halves = [
            self._pack([gate], gate_bias, _Ending.STORE, activation),
            self._pack([up], up_bias, _Ending.GATED_BY_OUT, None),
        ]
        return _join(halves, gate.rows)

    def experts(
        self,
        gates: Sequence[WeightRows],
        ups: Sequence[WeightRows],
        downs: Sequence[WeightRows],
        biases: ExpertBiases | None,
        clamp: ClampedSwiglu | None,
    ) -> PackedExperts:
        matrices = []
        for index, (gate, up, down) in enumerate(zip(gates, ups, downs, strict=True)):
            bias = torch.cat([biases.gate[index], biases.up[index]]) if biases else None
            matrices.append(self.stack([gate, up], bias, None) if clamp else self.gated(gate, up, bias, "silu"))
            if matrices[-1].parts == 1:
                matrices.append(PackedMatrix(0, 0, 1, _NO_PANELS, ()))
            matrices.append(self.stack([down], biases.down[index] if biases else None, None))
        return PackedExperts(_join(matrices, downs[0].rows), clamp)

    def _pack(
        self,
        parts: Sequence[WeightRows],
        bias: Tensor | None,
        ending: _Ending,
        activation: Activation | None,
        first_output: int = 0,
    ) -> PackedMatrix:
        name, inputs = parts[0].block_format or _FLOAT_FORMATS[self._given_dtype], parts[0].held_columns
        if name not in _FORMATS or inputs % SIZES[name][0]:
            raise ValueError(f"The C++ kernels cannot hold rows of {inputs} weights as {name}")
        paired = ending == _Ending.GATED_PAIR
        outputs = parts[0].rows if paired else sum(part.rows for part in parts)
        per_panel = self._lanes if paired else 2 * self._lanes
        panels = -(-outputs // per_panel)
        format_number = _FORMATS.index("Int16" if self._as_shorts and name == "F32" else name)
        data = self._arena.take(panels * 2 * self._lanes * _kernels.packed_row_bytes(format_number, inputs))
        if bias is not None:
            halves = 2 if paired else 1
            padded = functional.pad(bias.float().view(halves, outputs), (0, panels * per_panel - outputs))
            bias = padded.view(halves, panels, per_panel).transpose(0, 1).contiguous()
        order, width = parts[0].order, parts[0].columns
        bias_at, order_at = (0 if tensor is None else tensor.data_ptr() for tensor in (bias, order))
        epilogue = (ending, ACTIVATIONS.index(activation), bias_at)
        fields = (data.data_ptr(), format_number, outputs, inputs, *epilogue, first_output, order_at, width)
        tensors = tuple(tensor for tensor in (data, bias, order) if tensor is not None)
        matrix = PackedMatrix(outputs, width, 1, fields, tensors)
        first_row = 0
        for index, part in enumerate(parts if inputs else ()):
            self._fill(matrix, name, part, 0 if paired else first_row, index if paired else 0)
            first_row += part.rows
        return matrix

    def _fill(self, matrix: PackedMatrix, name: str, part: WeightRows, first_row: int, vector: int) -> None:
        row_bytes = bytes_of(name, part.held_columns)
        for start, piece in part.pieces(2 * self._lanes):
            raw = (
                (piece if part.block_format else piece.to(self._dtype).to(self._given_dtype))
                .contiguous()
                .flatten()
                .view(torch.uint8)
            )
            if len(raw) != len(piece) * row_bytes:
                raise ValueError(
                    f"Rows of {len(raw) // len(piece)} bytes are not {part.held_columns} weights of {name}"
                )
            program = Program()
            program.tensors += matrix.tensors
            source = program.address(raw, torch.uint8, len(raw))
            program.add(OpCode.PACK, (*matrix.fields, source, first_row + start, len(piece), row_bytes, vector))
            self._execute(program)
