"""Safetensors files. Listing their tensors does not import torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tgi_backends.checkpoints.sources.mapped import MappedTensor, OpenFile
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import FETCH_AGAIN, open_binary


def read_safetensors(path: Path, open_file: OpenFile) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    with _explained(path), safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            header = file.get_slice(name)
            shape, dtype = tuple(header.get_shape()), header.get_dtype()
            # numpy has no bfloat16 or FP8. But `check`, which avoids torch, reads integer vectors such as GPTQ's g_idx.
            opener = _open_for_numpy if dtype.startswith(("I", "U8")) and len(shape) < 2 else _open_for_torch
            tensors[name] = MappedTensor(shape, dtype, name, path, opener, open_file)
    return tensors


def _open(framework: str, path: Path) -> Callable[[str], Any]:
    with _explained(path):
        file = safe_open(path, framework)

    def get_tensor(name: str) -> Any:
        try:
            return file.get_tensor(name)
        except SafetensorError:
            raise KeyError(name) from None

    return get_tensor


_open_for_numpy, _open_for_torch = partial(_open, "numpy"), partial(_open, "pt")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        with open_binary(path):  # which names a missing file, a Git LFS pointer and the like
            yield
    except SafetensorError as error:
        raise LoadError(f"{path} is cut short or has a corrupt header ({str(error)[:200]}). {FETCH_AGAIN}") from None
    except (MemoryError, RuntimeError) as error:
        raise LoadError(
            f"{path} cannot be mapped into memory ({error}). Save the model in smaller files, or add memory."
        ) from None
