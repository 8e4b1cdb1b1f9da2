"""Tensors in files that a library maps into memory, read without letting the mapped pages pile up."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tgi_backends.checkpoints.sources.memory import copy_rectangle
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.errors import LoadError

_MOST_MAPPED = 1 / 32  # of the process's memory

# Opens a file, and returns a function from a tensor's name to the tensor.
Opener = Callable[[Path], Callable[[str], Any]]


class OpenFile:
    """The file that was read last.

    safetensors and `torch.load` map a file, and each page that is read counts as our memory until the file is closed.
    But opening it parses its whole header, which is too slow for every read. So it is reopened once many pages gather.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._handles: dict[Opener, Callable[[str], Any]] = {}
        self._mapped_before = 0
        self._last_read: tuple[str, range] | None = None

    def tensor(self, path: Path, opener: Opener, name: str, rows: range) -> Any:
        """The whole tensor, of which the caller is about to read `rows`."""
        process = psutil.Process()
        memory = process.memory_info()
        is_full = memory.shared - self._mapped_before > memory.rss * _MOST_MAPPED
        # Other columns of the same rows lie in pages that are mapped already, and should not be read twice.
        if path != self._path or (is_full and (name, rows) != self._last_read):
            self._handles.clear()
            self._path, self._mapped_before = path, process.memory_info().shared
        self._last_read = name, rows
        if opener not in self._handles:
            self._handles[opener] = opener(path)
        return self._handles[opener](name)


@dataclass(frozen=True)
class MappedTensor(StoredTensor):
    name: str
    path: Path
    opener: Opener
    file: OpenFile

    def _read(self, rows: range, columns: range) -> np.ndarray:
        try:
            tensor = self.file.tensor(self.path, self.opener, self.name, rows)
        except KeyError:
            tensor = None
        if tensor is None or tuple(tensor.shape) != self.shape or tensor.itemsize * self.columns != self.row_bytes:
            raise LoadError(f"{self.path} changed while it was being read. Start again once it is whole.")
        return copy_rectangle(tensor, rows, columns)
