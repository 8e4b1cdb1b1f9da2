"""Files written by `torch.save`. They are only ever loaded with `weights_only`, so no code in them runs."""

import importlib
import mmap
import pickle
import pickletools
import struct
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tgi_backends.checkpoints.sources.memory import MemoryTensor, type_name
from tgi_backends.checkpoints.sources.stored import FileTensor, StoredTensor, corrupt_header, require_length
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import FETCH_AGAIN, open_binary

_RECORD_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow it
_MOST_COMPRESSION = 16  # weights hardly shrink
_LARGEST_PICKLE = 1 << 26  # it holds names and shapes, and no weights
_HARMLESS_SIZE = 1 << 26
_LEGACY_PREAMBLES = 3  # pickles that come before the tensors' own


class TorchFiles:
    """Reads tensors in place where it can. For the rest, it keeps the last whole file that it had to load."""

    def __init__(self) -> None:
        self._loaded: dict[Path, Mapping[str, Any]] = {}

    def read(self, path: Path) -> dict[str, StoredTensor]:
        with open_binary(path) as file:
            if not file.read(2).startswith((b"PK", pickle.PROTO)):
                raise LoadError(f"{path} is empty or is not a PyTorch weights file. {FETCH_AGAIN}")
        _check_claims(path)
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


def _check_claims(path: Path) -> None:
    """Torch allocates whatever a record or a pickle asks for, before it finds that the file has no such data."""
    most = max(path.stat().st_size * _MOST_COMPRESSION, _HARMLESS_SIZE)
    if (claimed := _largest_claim(path, most)) > most:
        raise corrupt_header(path, f"it claims a size of {min(claimed, 2**64):,}, far more than the file holds")


def _largest_claim(path: Path, most: int) -> int:
    with open_binary(path) as file:
        if _is_legacy(path):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return [_largest_number(data) for _ in range(_LEGACY_PREAMBLES + 1)][-1]
        try:
            with zipfile.ZipFile(file) as archive:
                if (total := sum(record.file_size for record in archive.infolist())) > most:
                    return total
                pickles = [record for record in archive.infolist() if record.filename.lower().endswith("/data.pkl")]
                for record in pickles:
                    del record.CRC  # so that it is not checked, since torch can be told to write none
                return max(_largest_number(archive.open(record).read(_LARGEST_PICKLE)) for record in pickles)
        except Exception:  # zipfile raises errors of many types for a damaged file
            raise LoadError(f"{path} is cut short or corrupt: its records are unreadable. {FETCH_AGAIN}") from None


def _largest_number(pickled: Any) -> int:
    """Reads a pickle's instructions without running them. Loading it will find what else is wrong."""
    largest = 0
    with suppress(ValueError, OverflowError):
        for _, argument, _ in pickletools.genops(pickled):
            largest = max(largest, argument) if isinstance(argument, int) else largest
    return largest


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
