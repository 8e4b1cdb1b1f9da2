"""Folders of links, which show files from several places as one model and leave those places as they are."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tgi_backends.checkpoints.layout import OWN_ADAPTER, OWN_SPECULATOR, all_parts, list_folder
from tgi_backends.common.files import read_optional_json
from tgi_backends.common.scratch import scratch_folder
from tgi_backends.hub.repository import TOKENIZER_FILES, has_tokenizer


def with_weights(snapshot: Path, override: Path) -> Path:
    """The snapshot's config and tokenizer, and the weights of `override`."""

    def is_weights(path: Path) -> bool:
        return path.name.endswith((".safetensors", ".bin", ".index.json"))

    targets = [path for path in snapshot.iterdir() if not is_weights(path)] + list(
        filter(is_weights, override.iterdir())
    )
    digest = hashlib.sha256(repr(sorted(targets)).encode()).hexdigest()[:16]
    folder = snapshot.parents[1] / "overrides" / digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _link_all(targets, folder)
    except OSError:  # a read-only cache
        folder = scratch_folder("lightshard-model-")
        _link_all(targets, folder)
    return folder


def with_adapter(base: Path, adapter: Path) -> Path:
    """A base model with the adapter that every request gets. The adapter's tokenizer replaces all of the base's."""
    folder, own = scratch_folder("lightshard-model-"), list_folder(adapter)
    (folder / OWN_ADAPTER).symlink_to(adapter)
    if not base.is_dir():
        _link_all(map(base.with_name, all_parts(base.name)), folder)
        return folder
    _link_all((adapter / name for name in own if name in (*TOKENIZER_FILES, "generation_config.json")), folder)
    replaced = TOKENIZER_FILES if has_tokenizer(own) else ()
    _link_all((base / name for name in list_folder(base) if name not in replaced), folder)
    return folder


def with_speculator(base: Path, speculator: Path) -> Path:
    """A base model with a speculator. As in TGI, the tokens are the base's and a chat template may be the other's."""
    folder, config = scratch_folder("lightshard-model-"), speculator / "tokenizer_config.json"
    (folder / OWN_SPECULATOR).symlink_to(speculator)
    if not base.is_dir():
        _link_all(map(base.with_name, all_parts(base.name)), folder)
        return folder
    has_template = bool(read_optional_json(config).get("chat_template"))
    _link_all([config] * has_template, folder)
    _link_all((base / name for name in list_folder(base) if not (has_template and "chat_template" in name)), folder)
    return folder


def _link_all(targets: Iterable[Path], folder: Path) -> None:
    """Of two with one name, the first stays."""
    for target in targets:
        with suppress(FileExistsError):
            (folder / target.name).symlink_to(target)
