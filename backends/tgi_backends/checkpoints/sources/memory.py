"""Tensors that are already in memory, as torch tensors or numpy arrays."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor, bytes_of
from tgi_backends.common.errors import LoadError


def type_name(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return FLOAT_TYPES.get(name, name)


@dataclass(frozen=True)
class MemoryTensor(StoredTensor):
    fetch: Callable[[], Any]

    def _read(self, rows: range, columns: range) -> np.ndarray:
        part = self.fetch().reshape(-1, self.columns)[rows.start : rows.stop, columns.start : columns.stop]
        if not isinstance(part, np.ndarray):
            torch = importlib.import_module("torch")
            part = part.detach().cpu().view(getattr(torch, f"int{8 * part.itemsize}")).numpy()  # numpy has no bfloat16
        shape = len(rows), bytes_of(self.dtype, len(columns))
        return np.array(part, order="C").reshape(-1).view(np.uint8).reshape(shape)


def read_weight_dict(weight_dict: Mapping[str, Any]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in weight_dict.items():
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")) or getattr(tensor, "is_meta", False):
            raise LoadError(f"{name} in weight_dict is not a tensor with data. Pass the model's CPU tensors.")
        tensors[str(name)] = MemoryTensor(tuple(tensor.shape), type_name(tensor), partial(weight_dict.get, name))
    return tensors
