"""Downloading a model into the Hub's usual cache: first its small files, and then, if it can be served, its weights."""

import hashlib
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing import TimeoutError as StillRunning
from multiprocessing.pool import ThreadPool  # unlike an executor's, its threads do not hold up an exit
from pathlib import Path

from huggingface_hub import HfFileMetadata

from tgi_backends.checkpoints.layout import (
    INDEX,
    indexed_files,
    medusa_files,
    read_weight_map,
    speculator_kind,
    weight_entries,
)
from tgi_backends.checkpoints.sources.folder import merge_parts
from tgi_backends.checkpoints.sources.stored import StoredTensor
from tgi_backends.common.errors import LoadError
from tgi_backends.hub.client import Commit, using_hub
from tgi_backends.hub.repository import Wanted, code_files, small_files, unnoticed_files
from tgi_backends.planning.memory import readable_size

_PARALLEL_FILES = 4
_SECONDS_BETWEEN_REPORTS = 5.0
_ABANDONED_SECONDS = 600
_SHORT_TIMEOUT = 5  # seconds; a server with no route to the Hub waits this long before it serves what it has
_SHORT_PAUSE = 1  # seconds between its tries, whatever a busy Hub asks for


def complete_snapshot(wanted: Wanted, cache: Path, snapshot: Path) -> None:
    """Add the small files that a cached commit lacks."""
    with using_hub(wanted, cache):
        _fetch_small_files(Commit(replace(wanted, revision=snapshot.name), cache, _SHORT_TIMEOUT, _SHORT_PAUSE))


def _fetch_small_files(commit: Commit) -> None:
    for name in small_files(commit.files):
        commit.fetch(name)
    for name in code_files(commit.snapshot / "config.json", commit.files) if "config.json" in commit.files else ():
        commit.fetch(name)
    for name in set(unnoticed_files(commit.snapshot)) - commit.files:
        commit.note_absent(name)


class Download:
    """The constructor fetches all but the weights, and `finish` those. `model` is the folder or the GGUF file."""

    def __init__(self, wanted: Wanted, cache: Path, report: Callable[[str], None]) -> None:
        self._wanted, self._cache, self._report = wanted, cache, report
        self._root = cache / wanted.folder_name
        self.has_config = self.is_adapter = False
        with using_hub(wanted, cache):
            self._commit = Commit(wanted, cache)
            self.model, self._weights = self._start()
        absent = [name for name in self._weights if name not in self._commit.files]
        self._weights = [name for name in self._weights if name not in absent]
        if absent and not self._has_every_indexed_tensor():
            raise LoadError(f"{wanted.repository} lacks {absent[0]}, a part of its weights. Try another --revision.")
        self.missing = [name for name in self._weights if not (self._commit.snapshot / name).is_file()]

    def _start(self) -> tuple[Path, list[str]]:
        wanted, files, snapshot = self._wanted, self._commit.files, self._commit.snapshot
        if weights := wanted.adapter_files(files):
            self.is_adapter = True
            if wanted.with_base:
                _fetch_small_files(self._commit)
            return snapshot, weights
        if wanted.adapter:
            raise LoadError(f"{wanted.repository} holds no adapter saved by PEFT. Check --lora-adapters.")
        if weights := wanted.gguf_parts(files):
            return snapshot / weights[0], weights
        if wanted.quantisation:
            raise LoadError(f"{wanted.repository} has no GGUF files. Take :{wanted.quantisation} off --model-id.")
        weights = weight_entries(files) or medusa_files(files)
        if "config.json" not in files or (wanted.weights and not weights):
            raise LoadError(
                f"{wanted.repository} has neither a config.json with .safetensors or .bin weights nor a GGUF file. "
                "Set --model-id to a repository that holds a whole model."
            )
        _fetch_small_files(self._commit)
        if speculator_kind(snapshot):
            weights = medusa_files(files) or weights
        else:
            self.has_config, weights = True, weights if wanted.weights else []
        if weights and weights[0].endswith(INDEX):
            self._commit.fetch(weights[0])
            weights = indexed_files(snapshot / weights[0], files)
        return snapshot, weights

    def _has_every_indexed_tensor(self) -> bool:
        if not self.headers:
            return False
        first = weight_entries(self._commit.files)[0]
        return first.endswith(INDEX) and self.headers.keys() >= read_weight_map(self.model / first).keys()

    @cached_property
    def headers(self) -> dict[str, StoredTensor] | None:
        """The tensors' names, shapes and types. Only safetensors files give them without being downloaded."""
        if not self.has_config or not all(name.endswith(".safetensors") for name in self._weights):
            return None
        with using_hub(self._wanted, self._cache), ThreadPool(_PARALLEL_FILES) as pool:
            parts = pool.map(self._commit.headers, self._weights)
        return merge_parts(dict(zip(map(Path, self._weights), parts, strict=True)))

    def finish(self) -> None:
        with using_hub(self._wanted, self._cache):
            if self.missing:
                self._fetch_weights()
            # The branch is pointed at the commit last, so that it never names a snapshot that is half there.
            revision, sha = self._wanted.revision, self._commit.sha
            reference = self._root / "refs" / revision
            if revision != sha and not (reference.is_file() and reference.read_text() == sha):
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(sha)

    def _fetch_weights(self) -> None:
        repository, files = self._wanted.repository, {name: self._commit.metadata(name) for name in self.missing}
        self._root.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned_files()
        # The cache keeps a file's content under its ETag, so one that another commit shares is there already.
        total = sum(file.size or 0 for file in files.values() if not (self._root / f"blobs/{file.etag}").is_file())
        if (free := shutil.disk_usage(self._root).free) < total:
            raise LoadError(
                f"{repository} needs {readable_size(total)} more, and {self._cache} has {readable_size(free)} free. "
                "Make room, or set --huggingface-hub-cache to another folder."
            )
        self._report(f"Downloading {readable_size(total)} of {repository} to {self._cache}")
        started, before, left = time.monotonic(), self._bytes_in_cache(), len(files)
        with ThreadPool(_PARALLEL_FILES) as pool:
            finished = pool.imap_unordered(lambda name: self._fetch_verified(name, files[name]), files)
            while left:
                try:
                    self._report(f"Downloaded {finished.next(_SECONDS_BETWEEN_REPORTS)}")
                    left -= 1
                except StillRunning:
                    done = max(self._bytes_in_cache() - before, 0)
                    speed = readable_size(done / (time.monotonic() - started))
                    self._report(f"Downloaded {readable_size(done)} of {readable_size(total)} at {speed}/s")

    def _fetch_verified(self, name: str, file: HfFileMetadata) -> str:
        """Over plain HTTP the library compares only the size. A large file's ETag is its SHA-256."""
        self._commit.fetch(name)
        path = self._commit.snapshot / name
        if re.fullmatch(r"[0-9a-f]{64}", file.etag or ""):
            with path.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").hexdigest()
            if digest != file.etag:
                for damaged in (path.resolve(), path):
                    damaged.unlink(missing_ok=True)
                raise LoadError(f"{name} of {self._wanted.repository} arrived damaged. Start again to fetch it anew.")
        return name

    def _bytes_in_cache(self) -> int:
        total = 0
        for blob in self._root.glob("blobs/*"):
            with suppress(FileNotFoundError):  # it is renamed once it is whole
                total += blob.stat().st_size
        return total

    def _remove_abandoned_files(self) -> None:
        """A download that is killed leaves a temporary file, which no later one continues or removes."""
        for path in (*self._root.glob("blobs/*.*.incomplete"), *self._root.glob("blobs/*.partial")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
