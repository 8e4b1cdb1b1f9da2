"""GGUF files.

The header is parsed here because the gguf package's reader builds numpy arrays for each token of the vocabulary, which
takes many seconds.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tgi_backends.checkpoints.layout import all_parts
from tgi_backends.checkpoints.sources.folder import merge_parts, require_parts
from tgi_backends.checkpoints.sources.stored import GGUF_BLOCKS, StoredTensor, bytes_of
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import FETCH_AGAIN, open_binary

# By GGUF's type number, as `struct` spells them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K",
    13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS", 30: "BF16",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
# A damaged header that claims more than these is refused before anything is allocated.
_MOST_ENTRIES = 1 << 22  # of all lists together; real vocabularies and merges stay under a million each
_MOST_NAMES = 1 << 16  # of keys, and of tensors
_LONGEST_STRING = 1 << 26
_LARGEST_HEADER = 1 << 28
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    path: Path
    offset: int

    def _read(self, rows: range, columns: range) -> np.ndarray:
        first, last = bytes_of(self.dtype, columns.start), bytes_of(self.dtype, columns.stop)
        if not rows:
            return np.empty((0, last - first), np.uint8)
        try:  # mapped pages count as this process's memory, so only these rows are mapped, and only for this read
            offset = self.offset + rows.start * self.row_bytes
            mapped = np.memmap(self.path, np.uint8, "r", offset, (len(rows), self.row_bytes))
        except (OSError, ValueError) as error:
            raise LoadError(f"{self.path} can no longer be read: {error}. {FETCH_AGAIN}") from None
        return np.array(mapped[:, first:last])


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_gguf(first: Path) -> GgufFile:
    """Read a model with all of its parts."""
    paths = [first.with_name(name) for name in all_parts(first.name)]
    require_parts(paths)
    parts = {path: read_gguf_part(path) for path in paths}
    for number, (path, part) in enumerate(parts.items()):
        place = (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1)
        if place != (number, len(paths)):
            raise LoadError(
                f"{path} is one of {place[1]} parts, and its name does not say which. "
                "Keep all parts in one folder under their own names, such as NAME-00001-of-00002.gguf."
            )
    return GgufFile(parts[paths[0]].metadata, merge_parts({path: part.tensors for path, part in parts.items()}))


def read_gguf_part(path: Path) -> GgufFile:
    with open_binary(path) as file:
        if file.read(4) != b"GGUF":
            raise LoadError(f"{path} is not a GGUF file. Set --model-id to a model's folder, or download it again.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Header(path, data).read()
            except (struct.error, OverflowError):
                raise LoadError(f"{path} is cut short or has a corrupt header. {FETCH_AGAIN}") from None


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = 4
        self._entries = 0

    def read(self) -> GgufFile:
        (version,) = self._unpack("I")
        if version not in (2, 3):
            raise LoadError(
                f"{self._path} is not little-endian GGUF of version 2 or 3. Convert the model with a current llama.cpp."
            )
        tensor_count, key_count = self._count(_MOST_NAMES), self._count(_MOST_NAMES)
        metadata = {}
        for _ in range(key_count):
            (key,) = self._strings(1)
            metadata[key] = self._value(key)
        entries = [self._tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._corrupt("general.alignment is not a positive number")
        data_start = -(-self._position // alignment) * alignment
        tensors: dict[str, StoredTensor] = {}
        end = 0
        for offset, name, shape, dtype in sorted(entries):
            tensor = GgufTensor(shape, dtype, self._path, data_start + offset)
            if name in tensors or offset < end or (dtype in GGUF_BLOCKS and shape[-1] % GGUF_BLOCKS[dtype][0]):
                raise self._corrupt(f"{name} does not fit its type or its neighbours")
            tensors[name] = tensor
            end = offset + (bytes_of(dtype, tensor.size) if dtype in GGUF_BLOCKS else 0)
        if tensors and (length := len(self._data)) < (needed := data_start + end):
            raise LoadError(f"{self._path} is cut short: it has {length:,} bytes and needs {needed:,}. {FETCH_AGAIN}")
        return GgufFile(metadata, tensors)

    def _corrupt(self, detail: str) -> LoadError:
        return LoadError(f"{self._path} has a corrupt header: {detail}. {FETCH_AGAIN}")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._position)
        self._position += struct.calcsize("<" + layout)
        return values

    def _count(self, most: int) -> int:
        (count,) = self._unpack("Q")
        if count > most:
            raise self._corrupt(f"it claims a list of {count:,} entries")
        return count

    def _strings(self, count: int) -> list[str]:
        data, position, strings = self._data, self._position, []
        for _ in range(count):
            (length,) = _LENGTH.unpack_from(data, position)
            if length > _LONGEST_STRING or position > _LARGEST_HEADER:
                raise self._corrupt(f"it claims a string of {length:,} bytes")
            position += _LENGTH.size + length
            strings.append(data[position - length : position].decode(errors="replace"))
        if position > len(data):
            raise struct.error
        self._position = position
        return strings

    def _value(self, key: str) -> Any:
        (kind,) = self._unpack("I")
        if kind != _ARRAY:
            return self._values(key, kind, 1)[0]
        (kind,) = self._unpack("I")
        count = self._count(_MOST_ENTRIES - self._entries)
        self._entries += count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise self._corrupt(f"{key[:80]!r} has the unknown type {kind}")
        return list(self._unpack(f"{count}{_SCALARS[kind]}"))

    def _tensor_entry(self) -> tuple[int, str, tuple[int, ...], str]:
        (name,) = self._strings(1)
        (dimensions,) = self._unpack("I")
        if not 0 < dimensions <= _MOST_DIMENSIONS:
            raise self._corrupt(f"{name[:80]!r} claims {dimensions} dimensions")
        *sizes, kind, offset = self._unpack(f"{dimensions}QIQ")
        return offset, name, tuple(reversed(sizes)), _type_name(kind)


def _type_name(kind: int) -> str:
    if kind in _TENSOR_TYPES:
        return _TENSOR_TYPES[kind]
    from gguf import GGMLQuantizationType  # slow to import, and needed only to name a type that we refuse

    try:
        return GGMLQuantizationType(kind).name
    except ValueError:
        return f"type {kind}"
