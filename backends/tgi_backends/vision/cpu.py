"""A tower's `nn.Linear` on our C++ matmul."""

from typing import Any

import torch
from torch import Tensor

from tgi_backends.checkpoints.checkpoint import Tensors
from tgi_backends.ops.cpu import CpuOps
from tgi_backends.ops.interface import WeightRows
from tgi_backends.vision.loading import read_floats, replace_attribute


def move_to_kernels(model: Any, tensors: Tensors, dtype: torch.dtype, threads: int) -> Tensors:
    """Returns the tensors that are left for torch. The kernels get threads apart from the decoder's."""
    ops, left = CpuOps(dtype, threads), dict(tensors)
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and f"{name}.weight" in left:
            weight, bias = left.pop(f"{name}.weight"), left.pop(f"{name}.bias", None)
            replace_attribute(model, name, PackedLinear(ops, read_floats(weight), read_floats(bias) if bias else None))
    return left


class PackedLinear(torch.nn.Module):
    def __init__(self, ops: CpuOps, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._ops = ops
        rows = WeightRows(len(weight), weight.shape[1], lambda start, stop: weight[start:stop])
        self._matrix = ops.pack([rows], None if bias is None else bias.float())

    def forward(self, x: Tensor) -> Tensor:
        matrix = self._matrix
        out = x.new_empty(*x.shape[:-1], matrix.outputs)
        self._ops.linear(x.reshape(-1, matrix.inputs).contiguous(), matrix, out.view(-1, matrix.outputs))
        return out
