"""Tensors that are already in memory, as torch tensors or numpy arrays."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tgi_backends.checkpoints.sources.stored import FLOAT_TYPES, StoredTensor
from tgi_backends.common.errors import LoadError


def type_name(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return FLOAT_TYPES.get(name, name)


@dataclass(frozen=True)
class MemoryTensor(StoredTensor):
    fetch: Callable[[], Any]

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self.fetch().reshape(-1, self.columns)[start:stop]
        if not isinstance(rows, np.ndarray):
            torch = importlib.import_module("torch")
            rows = rows.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        return np.array(rows, order="C").reshape(-1).view(np.uint8).reshape(stop - start, self.row_bytes)


def read_weight_dict(weight_dict: Mapping[str, Any]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in weight_dict.items():
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")) or getattr(tensor, "is_meta", False):
            raise LoadError(f"{name} in weight_dict is not a tensor with data. Pass the model's CPU tensors.")
        tensors[str(name)] = MemoryTensor(tuple(tensor.shape), type_name(tensor), partial(weight_dict.get, name))
    return tensors
