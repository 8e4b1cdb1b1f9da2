"""Files written by `torch.save`. They are only ever loaded with `weights_only`, so no code in them runs."""

import importlib
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tgi_backends.checkpoints.sources.mapped import MappedTensor, OpenFile
from tgi_backends.checkpoints.sources.memory import type_name
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import FETCH_AGAIN, open_binary


def read_torch_file(path: Path, open_file: OpenFile) -> dict[str, StoredTensor]:
    return {
        name: MappedTensor(tuple(tensor.shape), type_name(tensor), name, path, _open, open_file)
        for name, tensor in _load(path).items()
    }


def _open(path: Path) -> Callable[[str], Any]:
    return _load(path).__getitem__


def _load(path: Path) -> Mapping[str, Any]:
    with open_binary(path) as file:
        start = file.read(2)
    is_legacy = start.startswith(pickle.PROTO)  # before 1.6, torch wrote bare pickles instead of a zip archive
    if not is_legacy and start != b"PK":
        raise LoadError(f"{path} is empty or is not a PyTorch weights file. {FETCH_AGAIN}")
    torch = importlib.import_module("torch")  # the launcher and the router import this module
    try:
        can_map = not is_legacy and not _is_compressed(path)
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError:
        if is_legacy:
            raise LoadError(
                f"{path} is in the format of PyTorch before 1.6, and this PyTorch will not load it safely. "
                "If you trust the file, save its tensors again as safetensors."
            ) from None
        raise LoadError(
            f"{path} is corrupt or holds Python objects besides tensors, which could run code when loaded. "
            "Use the model's safetensors files, or download it again."
        ) from None
    except Exception as error:  # torch and zipfile raise errors of many types for a damaged file
        cause = str(error).partition("\n")[0][:200]
        raise LoadError(f"{path} is cut short or corrupt ({cause}). {FETCH_AGAIN}") from None
    if not isinstance(state, Mapping) or not all(
        isinstance(name, str) and torch.is_tensor(value) and value.layout == torch.strided and not value.is_meta
        for name, value in state.items()
    ):
        raise LoadError(f"{path} is not a mapping from names to tensors. Save the model's state_dict() alone.")
    return state


def _is_compressed(path: Path) -> bool:
    """torch never compresses, but a zip tool may have. Mapped, the compressed bytes would pass for weights."""
    with zipfile.ZipFile(path) as archive:
        return any(record.compress_type != zipfile.ZIP_STORED for record in archive.infolist())
