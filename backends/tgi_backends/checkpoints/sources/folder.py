"""The tensors of a folder of safetensors or `.bin` files."""

from pathlib import Path

from tgi_backends.checkpoints.layout import INDEX, list_folder, read_weight_map, weight_entries, weight_files
from tgi_backends.checkpoints.sources.mapped import OpenFile
from tgi_backends.checkpoints.sources.safetensors_file import read_safetensors
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.checkpoints.sources.torch_file import read_torch_file
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import is_present, some_of


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    paths = weight_files(folder)
    if not paths:
        raise LoadError(f"{folder} has no weights. Put the model's .safetensors, .bin or .gguf files there.")
    there = list(filter(is_present, paths))
    tensors = read_weight_files(there)
    if there != paths:
        # An index may count parts that a later save had no need for.
        first = weight_entries(list_folder(folder))[0]
        if not first.endswith(INDEX) or not tensors.keys() >= read_weight_map(folder / first).keys():
            require_parts(paths)
    return tensors


def read_weight_files(paths: list[Path]) -> dict[str, StoredTensor]:
    parts, open_file = {}, OpenFile()
    for path in paths:
        parts[path] = (read_safetensors if path.suffix == ".safetensors" else read_torch_file)(path, open_file)
    return merge_parts(parts)


def require_parts(paths: list[Path]) -> None:
    if missing := [path.name for path in paths if not is_present(path)]:
        raise LoadError(
            f"Part of the weights is missing from {paths[0].parent}: {some_of(missing)}. Download or copy every part."
        )


def merge_parts(parts: dict[Path, dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path, part in parts.items():
        if repeated := sorted(tensors.keys() & part.keys()):
            other = next(other for other in parts if repeated[0] in parts[other])
            raise LoadError(f"{repeated[0]} is in both {other} and {path}. Remove the file that does not belong.")
        tensors |= part
    return tensors
