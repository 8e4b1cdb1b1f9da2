"""Finding a model in the Hub's cache on this machine."""

import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

from tgi_backends.common.files import as_path
from tgi_backends.hub.repository import Wanted, unnoticed_files


def cache_folders(cache_dir: str | Path | None) -> list[Path]:
    """Where models may be; downloads go to the first. TGI's images have kept them in /data and in /data/hub."""

    def variable(name: str) -> str:
        return os.environ.get(name, "").strip()

    usual_home = Path(variable("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    named = [folder for folder in (cache_dir, variable("HF_HUB_CACHE"), variable("HUGGINGFACE_HUB_CACHE")) if folder]
    roots = [as_path(folder) for folder in (*named, variable("HF_HOME") or usual_home)]
    folders = [roots[0] if named else roots[0] / "hub"]
    for root in roots:
        folders += [root, root.parent if root.name == "hub" else root / "hub"]
    return list(dict.fromkeys(folders))


def find_snapshot(cache: Path, wanted: Wanted) -> Path | None:
    """The folder of the revision's files, however few of them are there."""
    with suppress(OSError, ValueError):
        return Path(
            snapshot_download(
                wanted.repository, revision=wanted.revision, cache_dir=cache, local_files_only=True, ignore_patterns="*"
            )
        )
    # The library finds no commit by a short hash, or by a ref that was written with a line ending, as `echo` does.
    commit = wanted.revision
    with suppress(OSError, ValueError):
        commit = (cache / wanted.folder_name / "refs" / wanted.revision).read_text().strip()
    if re.fullmatch(r"[0-9a-f]{7,40}", commit):
        with suppress(OSError):
            return next((cache / wanted.folder_name / "snapshots").glob(f"{commit}*"), None)
    return None


def files_in_doubt(cache: Path, wanted: Wanted, snapshot: Path) -> list[str]:
    """Those of `unnoticed_files` that the cache neither holds nor knows the Hub to lack."""
    names = unnoticed_files(snapshot)
    return [name for name in names if try_to_load_from_cache(wanted.repository, name, cache, snapshot.name) is None]
