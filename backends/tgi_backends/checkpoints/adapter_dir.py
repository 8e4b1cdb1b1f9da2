"""`--lora-adapter-dir`, the only folder that adapters may be loaded from while a model serves."""

import os
from pathlib import Path

from tgi_backends.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path, is_present
from tgi_backends.specs.model import ModelSpec


class AdapterNotFound(LoadError):
    """The path is allowed, and nothing is there."""


def check_adapter_dir(adapter_dir: str, model: ModelSpec) -> None:
    if model.cache_policy.compresses_from or model.task != "generate":
        raise LoadError("--lora-adapter-dir does not work with a compressed KV cache or an embedding model. Omit it.")
    if not os.path.isdir(as_path(adapter_dir)):  # noqa: PTH112 (pathlib's raises without permission)
        raise LoadError(f"--lora-adapter-dir {adapter_dir} is not a folder. Create it, or name another.")


def locate_adapter(adapter_dir: str, path: str) -> tuple[Path, str]:
    """The adapter's real folder, and its path from `adapter_dir`, which is also where a relative `path` starts."""
    if "\0" in path:
        raise LoadError("`lora_path` has a null character. Name a folder inside --lora-adapter-dir.")
    root = _real(as_path(adapter_dir))
    folder = _real(root / path)
    files = (_real(folder / name) for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))
    # This comes first, so that no answer tells what exists outside.
    if not all(each.is_relative_to(root) for each in (folder, *files)):
        raise LoadError(f"{path!r:.200} leads out of --lora-adapter-dir. Copy the adapter's files into that folder.")
    if not is_present(folder):
        raise AdapterNotFound(f"There is no {path!r:.200} in --lora-adapter-dir. Name a folder that PEFT saved there.")
    return folder, str(folder.relative_to(root))


def _real(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    # At a link that loops, `realpath` stops following links, but still applies each `..` after it.
    if any(map(os.path.islink, (real, *real.parents))):
        raise LoadError("`lora_path` leads through a loop of links. Name the adapter's own folder.")
    return real
