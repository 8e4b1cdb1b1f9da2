"""Safetensors files. The library maps whole files and hides offsets, so the header is read here."""

import json
from pathlib import Path
from typing import Any

from tgi_backends.checkpoints.sources.stored import (
    SIZES,
    FileTensor,
    StoredTensor,
    bytes_of,
    corrupt_header,
    require_length,
)
from tgi_backends.common.files import open_binary

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    with open_binary(path) as file:
        length = path.stat().st_size
        require_length(path, length, _LENGTH_BYTES)
        header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if header_length > _LARGEST_HEADER:
            raise corrupt_header(path, f"it claims to be {header_length:,} bytes long")
        data_start = _LENGTH_BYTES + header_length
        require_length(path, length, data_start)
        try:
            header = json.loads(file.read(header_length))
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        raise corrupt_header(path, "it is not a JSON object")
    header.pop("__metadata__", None)

    entries = sorted((*_entry(path, name, entry), name) for name, entry in header.items())
    tensors: dict[str, StoredTensor] = {}
    end = 0
    for start, stop, shape, dtype, name in entries:
        tensors[name] = tensor = FileTensor(shape, dtype, path, data_start + start)
        if start < end or (dtype in SIZES and stop - start != bytes_of(dtype, tensor.size)):
            raise corrupt_header(path, f"the offsets of {name} do not fit its shape or its neighbours")
        end = stop
    require_length(path, length, data_start + end)
    return tensors


def _entry(path: Path, name: str, entry: Any) -> tuple[int, int, tuple[int, ...], str]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if (
            0 <= start <= stop and len(shape) <= 8 and all(isinstance(size, int) and size >= 0 for size in shape)
        ):
            return start, stop, tuple(shape), dtype
    raise corrupt_header(path, f"the entry of {name} is malformed")
