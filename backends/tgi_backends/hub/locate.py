"""From a model id to a local folder or GGUF file."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tgi_backends.checkpoints.layout import choose_gguf, find_gguf, list_folder, weight_entries
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path, is_present, stays_inside
from tgi_backends.common.scratch import scratch_folder
from tgi_backends.hub.repository import Wanted, complete_model

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")


def locate_model(
    model_id: str,
    revision: str | None = None,
    *,
    cache_dir: str | Path | None = None,
    weights_override: str | Path | None = None,
    download: bool = True,
    weights: bool = True,
    adapter: bool = False,
    report: Callable[[str], None] | None = None,
) -> Path:
    """Find a model on disk or in a cache, and only then on the Hub.

    `model_id` is a folder, a GGUF file or a repository; `NAME:Q4_K_M` chooses among GGUF files.
    Without `weights` the config and the tokenizer are enough. `weights_override` is a folder that has the weights.
    """
    model_id = str(model_id).strip()
    if not model_id:
        raise LoadError("--model-id is empty. Set it to a model's folder, a GGUF file or a Hub repository.")
    override = as_path(weights_override) if weights_override and weights else None
    if override and not weight_entries(list_folder(override) if override.is_dir() else []):
        raise LoadError(f"--weights-cache-override {override} has no .safetensors or .bin files. Check the folder.")
    name, _, quantisation = model_id.rpartition(":") if ":" in model_id else (model_id, "", "")
    if local := _local_model(model_id, name, quantisation):
        return local
    if override and is_present(override / "config.json") and any(override.glob("tokenizer*")):
        return override

    revision = (revision or "").strip() or "main"
    if not stays_inside(revision):
        raise LoadError(f"--revision {revision!r} is not a branch, a tag or a commit. Correct it or leave it out.")
    wanted = Wanted(name, revision, quantisation or None, weights and not override, adapter)
    caches = _cache_folders(cache_dir)
    model = next(filter(None, (_cached_model(cache, wanted) for cache in caches)), None)
    if model is None:
        offline = [key for key in _OFFLINE_VARIABLES if _variable(key).lower() in ("1", "true", "yes", "on")]
        if offline or not download:
            remedy = f"unset {offline[0]}" if offline else "run `text-generation-server download-weights` on it"
            raise LoadError(
                f"{model_id} is not a local folder, and {caches[0]} has no complete copy of its revision {revision}. "
                f"Check --model-id and --huggingface-hub-cache, or {remedy} to download it."
            )
        from tgi_backends.hub.download import download_model  # the Hub client is slow to import

        model = download_model(wanted, caches[0], report or (lambda line: None))
    return _with_weights(model, override) if override and model.is_dir() else model


def _local_model(model_id: str, name: str, quantisation: str) -> Path | None:
    whole, folder = as_path(model_id), as_path(name)
    # Where the working directory cannot be read, a repository's name is simply not a local path.
    exists = os.path.lexists(whole)
    if name and not exists and os.path.isdir(folder):  # noqa: PTH112
        files = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
        if not (parts := choose_gguf(files, quantisation, name)):
            raise LoadError(f"{name} has no GGUF files. Take :{quantisation} off --model-id.")
        return folder / parts[0]
    if exists or not _REPOSITORY.fullmatch(name) or (name.endswith(".gguf") and not quantisation):
        return find_gguf(whole) or whole
    return None


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _cache_folders(cache_dir: str | Path | None) -> list[Path]:
    """Where models may be; downloads go to the first. TGI's images have kept them in /data and in /data/hub."""
    usual_home = Path(_variable("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    named = [folder for folder in (cache_dir, _variable("HF_HUB_CACHE"), _variable("HUGGINGFACE_HUB_CACHE")) if folder]
    roots = [as_path(folder) for folder in (*named, _variable("HF_HOME") or usual_home)]
    folders = [roots[0] if named else roots[0] / "hub"]
    for root in roots:
        folders += [root, root.parent if root.name == "hub" else root / "hub"]
    return list(dict.fromkeys(folders))


def _cached_model(cache: Path, wanted: Wanted) -> Path | None:
    root, commit = cache / wanted.folder_name, wanted.revision
    with suppress(OSError, ValueError):
        commit = (root / "refs" / wanted.revision).read_text().strip()
    if not re.fullmatch(r"[0-9a-f]{7,40}", commit):
        return None
    with suppress(OSError):
        for snapshot in (root / "snapshots").glob(f"{commit}*"):
            return complete_model(snapshot, wanted)
    return None


def _with_weights(snapshot: Path, override: Path) -> Path:
    """A folder of links to the snapshot's config and tokenizer and to the weights of `override`."""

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


def _link_all(targets: list[Path], folder: Path) -> None:
    for target in targets:
        with suppress(FileExistsError):
            (folder / target.name).symlink_to(target)
