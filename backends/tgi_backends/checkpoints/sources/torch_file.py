"""Files written by `torch.save`. They are only ever loaded with `weights_only`, so no code in them runs."""

import importlib
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tgi_backends.checkpoints.errors import LoadError
from tgi_backends.checkpoints.files import FETCH_AGAIN, open_binary
from tgi_backends.checkpoints.sources.memory import MemoryTensor, type_name
from tgi_backends.checkpoints.sources.stored import FileTensor, StoredTensor, require_length


class TorchFiles:
    """Reads tensors in place where it can. For the rest, it keeps the last whole file that it had to load."""

    def __init__(self) -> None:
        self._loaded: dict[Path, Mapping[str, Any]] = {}

    def read(self, path: Path) -> dict[str, StoredTensor]:
        with open_binary(path) as file:
            start = file.read(2)
        if start == b"PK":
            in_place = _is_uncompressed(path)
        elif start.startswith(pickle.PROTO):
            in_place = False  # the format of torch before 1.6
        else:
            raise LoadError(f"{path} is empty or is not a PyTorch weights file. {FETCH_AGAIN}")

        length = path.stat().st_size
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in (_load(path, "meta") if in_place else self._whole(path)).items():
            shape, dtype = tuple(tensor.shape), type_name(tensor)
            # On the meta device torch reads no data, and notes where in the file each storage begins.
            storage_start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if in_place else None
            if storage_start is not None and tensor.is_contiguous():
                offset = storage_start + tensor.storage_offset() * tensor.element_size()
                require_length(path, length, offset + tensor.numel() * tensor.element_size())
                tensors[name] = FileTensor(shape, dtype, path, offset)
            else:
                tensors[name] = MemoryTensor(shape, dtype, partial(self._fetch, path, name))
        return tensors

    def _fetch(self, path: Path, name: str) -> Any:
        return self._whole(path)[name]

    def _whole(self, path: Path) -> Mapping[str, Any]:
        if path not in self._loaded:
            self._loaded.clear()
            self._loaded[path] = _load(path, "cpu")
        return self._loaded[path]


def _is_uncompressed(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise LoadError(f"{path} is cut short or corrupt: its table of contents is unreadable. {FETCH_AGAIN}") from None


def _load(path: Path, device: str) -> Mapping[str, Any]:
    torch = importlib.import_module("torch")
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        raise LoadError(
            f"{path} is corrupt or holds Python objects besides tensors, which could run code when loaded. "
            "Use the model's safetensors files, or download it again."
        ) from None
    except Exception:  # torch raises errors of many types for a damaged file
        raise LoadError(f"{path} is cut short or corrupt. {FETCH_AGAIN}") from None
    if not isinstance(state, Mapping) or not all(
        isinstance(name, str) and torch.is_tensor(value) and value.layout == torch.strided
        for name, value in state.items()
    ):
        raise LoadError(f"{path} is not a mapping from names to tensors. Save the model's state_dict() alone.")
    return state
