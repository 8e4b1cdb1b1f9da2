"""Tensors that are already in memory, as torch tensors or numpy arrays."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.common.errors import LoadError


def type_name(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return FLOAT_TYPES.get(name, name)


def copy_rectangle(tensor: Any, rows: range, columns: range) -> np.ndarray:
    """Part of a torch tensor or a numpy array, in the form that `StoredTensor.read` returns."""
    if not isinstance(tensor, np.ndarray):  # as integers of the same width, since numpy has no bfloat16 or FP8
        integers = getattr(importlib.import_module("torch"), f"int{8 * tensor.itemsize}")
        tensor = tensor.detach().view(integers)
    matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)
    part = matrix[rows.start : rows.stop, columns.start : columns.stop]
    copy = np.array(part if isinstance(part, np.ndarray) else part.cpu().numpy(), order="C")
    return copy.reshape(-1).view(np.uint8).reshape(len(rows), len(columns) * tensor.itemsize)


@dataclass(frozen=True)
class MemoryTensor(StoredTensor):
    name: str
    weight_dict: Mapping[str, Any] = field(compare=False, repr=False)

    def _read(self, rows: range, columns: range) -> np.ndarray:
        return copy_rectangle(self.weight_dict[self.name], rows, columns)


def read_weight_dict(weight_dict: Mapping[str, Any]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in weight_dict.items():
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")) or getattr(tensor, "is_meta", False):
            raise LoadError(f"{name} in weight_dict is not a tensor with data. Pass the model's CPU tensors.")
        tensors[str(name)] = MemoryTensor(tuple(tensor.shape), type_name(tensor), name, weight_dict)
    return tensors
