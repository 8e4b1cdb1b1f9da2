"""Fetching a model from the Hub into its usual cache."""

import hashlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, HfFileMetadata, constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, disable_progress_bars

from tgi_backends.checkpoints.layout import INDEX, indexed_files, weight_entries
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import stays_inside
from tgi_backends.hub.repository import Wanted, code_files, small_files
from tgi_backends.planning.memory import readable_size

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN")
_PARALLEL_FILES = 4
_SECONDS_BETWEEN_REPORTS = 5.0
_LISTING_TIMEOUT = 30.0


def download_model(wanted: Wanted, cache: Path, report: Callable[[str], None]) -> Path:
    token = next((value for name in _TOKEN_VARIABLES if (value := os.environ.get(name, "").strip())), None)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise LoadError("HF_TOKEN holds spaces or other characters that no token has. Copy the token again.")
    try:
        with disable_progress_bars():
            return _Download(wanted, cache, token, report).run()
    except LoadError:
        raise
    except Exception as error:  # the HTTP library, and so the types of its errors, depend on the client's release
        raise LoadError(_explain(error, wanted, cache, token)) from None


def _explain(error: Exception, wanted: Wanted, cache: Path, token: str | None) -> str:
    name = wanted.repository
    access = "check that HF_TOKEN is valid and may read it" if token else "set HF_TOKEN to a token that may read it"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its Hub page, and {access}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {wanted.revision!r}. Set --revision to one of its branches, tags or commits."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{name} is neither a local folder nor a Hub repository that can be read. "
            f"Check --model-id; if the repository is private, {access}."
        )
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
        return f"The cache {cache} cannot be written: {error.strerror}. Set --huggingface-hub-cache to another folder."
    cause = f"HTTP status {status}" if status else type(error).__name__
    return (
        f"{name} is not a local folder, and downloading it from the Hub failed ({cause}). "
        "Check --model-id and the network, and start again: the download will resume."
    )


class _Download:
    def __init__(self, wanted: Wanted, cache: Path, token: str | None, report: Callable[[str], None]) -> None:
        self._wanted, self._cache, self._token, self._report = wanted, cache, token, report
        info = HfApi(token=token).model_info(wanted.repository, revision=wanted.revision, timeout=_LISTING_TIMEOUT)
        if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
            raise LoadError(f"The Hub names no commit for {wanted.repository}. Check HF_ENDPOINT.")
        self._commit = str(info.sha)
        self._files = {file.rfilename for file in info.siblings or () if stays_inside(file.rfilename)}
        self._metadata: dict[str, HfFileMetadata] = {}
        self._root = cache / wanted.folder_name
        self._snapshot = self._root / "snapshots" / self._commit

    def run(self) -> Path:
        wanted = self._wanted
        if large := wanted.adapter_files(self._files):
            model = self._snapshot
        elif wanted.adapter:
            raise LoadError(f"{wanted.repository} holds no adapter saved by PEFT. Check --lora-adapters.")
        elif large := wanted.gguf_parts(self._files):
            model = self._snapshot / large[0]
        else:
            model, large = self._snapshot, weight_entries(self._files) if wanted.weights else []
            if wanted.quantisation:
                raise LoadError(f"{wanted.repository} has no GGUF files. Take :{wanted.quantisation} off --model-id.")
            if "config.json" not in self._files or (wanted.weights and not large):
                raise LoadError(
                    f"{wanted.repository} has neither a config.json with .safetensors or .bin weights nor a GGUF file. "
                    "Set --model-id to a repository that holds a whole model."
                )
            for name in small_files(self._files):
                self._link(name)
            for name in code_files(self._snapshot / "config.json", self._files):
                self._link(name)
            if large and large[0].endswith(INDEX):
                self._link(large[0])
                large = indexed_files(self._snapshot / large[0])
        if absent := [name for name in large if name not in self._files]:
            raise LoadError(f"{wanted.repository} lacks {absent[0]}, a part of its weights. Try another --revision.")
        self._fetch_all([name for name in large if not (self._snapshot / name).is_file()])
        if wanted.revision != self._commit:
            self._remember_revision()
        return model

    def _remember_revision(self) -> None:
        reference = self._root / "refs" / self._wanted.revision
        if not reference.is_file() or reference.read_text() != self._commit:
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(self._commit)

    def _link(self, name: str) -> None:
        """Put a file in the snapshot, downloading it unless its blob is there."""
        hf_hub_download(self._wanted.repository, name, revision=self._commit, cache_dir=self._cache, token=self._token)

    def _fetch_all(self, names: list[str]) -> None:
        if not names:
            return
        self._metadata = {name: get_hf_file_metadata(self._url(name), token=self._token) for name in names}
        total = sum(self._metadata[name].size or 0 for name in names)
        before = self._bytes_on_disk(names)
        self._snapshot.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(self._snapshot).free) < total - before:
            raise LoadError(
                f"{self._wanted.repository} needs {readable_size(total - before)} more, and {self._cache} has "
                f"{readable_size(free)} free. Make room, or set --huggingface-hub-cache to another folder."
            )
        resuming = f", resuming after {readable_size(before)}" if before else ""
        self._report(f"Downloading {readable_size(total)} of {self._wanted.repository} to {self._cache}{resuming}")

        waiting = iter(names)
        failures: list[Exception] = []

        def work() -> None:
            try:
                for name in waiting:
                    if not failures:
                        self._fetch(name)
                        self._report(f"Downloaded {name}")
            except Exception as error:
                failures.append(error)

        # An executor's threads would hold up the exit after a signal.
        workers = [threading.Thread(target=work, daemon=True) for _ in names[:_PARALLEL_FILES]]
        started = time.monotonic()
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(_SECONDS_BETWEEN_REPORTS)
            while worker.is_alive():
                done = self._bytes_on_disk(names)
                speed = readable_size(max(done - before, 0) / (time.monotonic() - started))
                self._report(f"Downloaded {readable_size(done)} of {readable_size(total)} at {speed}/s")
                worker.join(_SECONDS_BETWEEN_REPORTS)
        if failures:
            raise failures[0]

    def _blob(self, name: str) -> Path | None:
        """Where the cache keeps a large file, whose tag is its SHA-256."""
        tag = self._metadata[name].etag or ""
        return self._root / "blobs" / tag if re.fullmatch(r"[0-9a-f]{64}", tag) else None

    def _url(self, name: str) -> str:
        return hf_hub_url(self._wanted.repository, name, revision=self._commit)

    def _bytes_on_disk(self, names: list[str]) -> int:
        def size(name: str) -> int:
            blob = self._blob(name)
            for path in ([blob.with_suffix(".partial"), blob] if blob else []) + [self._snapshot / name]:
                try:
                    return path.stat().st_size
                except FileNotFoundError:
                    continue
            return 0

        return sum(map(size, names))

    def _fetch(self, name: str) -> None:
        """The Hub client forgets a partial file when its process ends, so large files are kept here until whole."""
        blob, size = self._blob(name), self._metadata[name].size
        if blob and size and size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            lock = self._cache / ".locks" / self._wanted.folder_name / f"{blob.name}.lock"
            for folder in (blob.parent, lock.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                if not blob.is_file():
                    self._fetch_blob(name, blob, size)
        self._link(name)

    def _fetch_blob(self, name: str, blob: Path, size: int) -> None:
        partial = blob.with_suffix(".partial")
        with partial.open("a+b") as file:
            if file.tell() < size:
                headers = build_hf_headers(token=self._token)
                http_get(self._url(name), file, resume_size=file.tell(), headers=headers, expected_size=size)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != blob.name:
            partial.unlink()
            raise LoadError(f"{name} of {self._wanted.repository} arrived damaged. Start again to download it afresh.")
        partial.rename(blob)
