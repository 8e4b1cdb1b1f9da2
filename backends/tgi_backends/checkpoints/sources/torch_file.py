"""Files written by `torch.save`. They are only ever loaded with `weights_only`, so no code in them runs."""

import importlib
import pickle
import struct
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

_RECORD_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow it


class TorchFiles:
    """Reads tensors in place where it can. For the rest, it keeps the last whole file that it had to load."""

    def __init__(self) -> None:
        self._loaded: dict[Path, Mapping[str, Any]] = {}

    def read(self, path: Path) -> dict[str, StoredTensor]:
        with open_binary(path) as file:
            if not file.read(2).startswith((b"PK", pickle.PROTO)):
                raise LoadError(f"{path} is empty or is not a PyTorch weights file. {FETCH_AGAIN}")
        record_starts = set() if _is_legacy(path) else _record_starts(path)
        state = _load(path, "meta") if record_starts else self._whole(path)
        # On the meta device torch reads no data, and works out where each storage begins.
        # That holds only for an archive that torch itself laid out.
        starts = {name: getattr(tensor.untyped_storage(), "_checkpoint_offset", -1) for name, tensor in state.items()}
        in_place = record_starts.issuperset(starts.values())

        length = path.stat().st_size
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in state.items():
            shape, dtype = tuple(tensor.shape), type_name(tensor)
            if in_place and tensor.is_contiguous():
                offset = starts[name] + tensor.storage_offset() * tensor.element_size()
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


def _is_legacy(path: Path) -> bool:
    """Whether it is in the format of torch before 1.6, which is not a zip archive."""
    with open_binary(path) as file:
        return file.read(1) == pickle.PROTO


def _record_starts(path: Path) -> set[int]:
    """Where the data of each uncompressed record of the archive begins."""
    starts = set()
    try:
        with open_binary(path) as file, zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if record.compress_type == zipfile.ZIP_STORED:
                    file.seek(record.header_offset)
                    skipped = sum(_RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size)))
                    starts.add(file.tell() + skipped)
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError):
        raise LoadError(f"{path} is cut short or corrupt: its table of contents is unreadable. {FETCH_AGAIN}") from None
    return starts


def _load(path: Path, device: str) -> Mapping[str, Any]:
    torch = importlib.import_module("torch")
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        if _is_legacy(path):
            raise LoadError(
                f"{path} is in the format of PyTorch before 1.6, and this PyTorch will not load it safely. "
                "If you trust the file, save its tensors again as safetensors."
            ) from None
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
