"""One commit of a Hub repository, through `huggingface_hub`."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import HfApi, HfFileMetadata, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, utils

from tgi_backends.checkpoints.sources.stored import StoredTensor, bytes_of
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import stays_inside
from tgi_backends.common.settings import TOKEN_VARIABLES
from tgi_backends.hub.repository import Wanted

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_PAUSES = (1, 2, 4, 8)  # seconds before each further try
# The errors of a connection that was made and then broke, in each HTTP client that a release of the library uses.
_CUT_OFF = ("ChunkedEncodingError", "ProtocolError", "RemoteProtocolError", "ReadError")

Result = TypeVar("Result")


@dataclass(frozen=True)
class HeaderOnly(StoredTensor):
    """A tensor that is still on the Hub. It reads as zeros, which is enough to check a model and estimate its size."""

    is_stand_in = True

    def _read(self, rows: range, columns: range) -> np.ndarray:
        return np.zeros((len(rows), bytes_of(self.dtype, len(columns))), np.uint8)


class Commit:
    """The constructor asks the Hub for the revision's commit and its files. Use it under `using_hub`."""

    def __init__(self, wanted: Wanted, cache: Path, timeout: float = 30, longest_pause: float = 60) -> None:
        self._longest_pause = longest_pause
        self._repository, self._cache, self._token = wanted.repository, cache, _token()
        self._api = HfApi(token=self._token)
        info = self._retried(self._api.model_info, self._repository, revision=wanted.revision, timeout=timeout)
        self.sha = str(info.sha)
        if not re.fullmatch(r"[0-9a-f]{40}", self.sha):
            raise LoadError(f"The Hub names no commit for {self._repository}. Check HF_ENDPOINT.")
        self.files = {file.rfilename for file in info.siblings or () if stays_inside(file.rfilename)}
        self.snapshot = cache / wanted.folder_name / "snapshots" / self.sha

    def fetch(self, name: str) -> None:
        """Put a file in the snapshot, unless it is there."""
        self._retried(
            hf_hub_download, self._repository, name, revision=self.sha, cache_dir=self._cache, token=self._token
        )

    def note_absent(self, name: str) -> None:
        """Asking for a file that the commit lacks makes the library record that in the cache."""
        with suppress(Exception):
            hf_hub_download(self._repository, name, revision=self.sha, cache_dir=self._cache, token=self._token)

    def metadata(self, name: str) -> HfFileMetadata:
        return self._retried(
            get_hf_file_metadata, hf_hub_url(self._repository, name, revision=self.sha), token=self._token
        )

    def headers(self, name: str) -> dict[str, StoredTensor]:
        """The tensors of a safetensors file, of which only the start is downloaded."""
        file = self._retried(self._api.parse_safetensors_file_metadata, self._repository, name, revision=self.sha)
        return {key: HeaderOnly(tuple(tensor.shape), tensor.dtype) for key, tensor in file.tensors.items()}

    def _retried(self, call: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
        """The library retries only some of its requests, and which ones differs by release."""
        for pause in _PAUSES:
            try:
                return call(*arguments, **keywords)
            except Exception as error:
                response = _response(error)
                if not _was_cut_off(error) and getattr(response, "status_code", None) not in _BUSY_STATUSES:
                    raise
                asked = getattr(response, "headers", {}).get("Retry-After", "")
                time.sleep(min(int(asked) if asked.isdecimal() else pause, self._longest_pause))
        return call(*arguments, **keywords)


def _token() -> str | None:
    token = next((value for name in TOKEN_VARIABLES if (value := os.environ.get(name, "").strip())), None)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise LoadError("HF_TOKEN holds spaces or other characters that no token has. Copy the token again.")
    return token


def _was_cut_off(error: BaseException | None) -> bool:
    return error is not None and (
        type(error).__name__ in _CUT_OFF or _was_cut_off(error.__cause__ or error.__context__)
    )


def _response(error: Exception) -> Any:
    """The Hub's answer behind an error, if there was one."""
    own = getattr(error, "response", None)
    return getattr(error.__cause__, "response", None) if own is None else own


@contextmanager
def using_hub(wanted: Wanted, cache: Path) -> Iterator[None]:
    """Keep the library's progress bars out of the log, and turn any failure into a LoadError."""
    had_bars = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the library's HTTP client, and so the types of its errors, vary by release
        raise LoadError(_explain(error, wanted, cache)) from None
    finally:
        if had_bars:
            utils.enable_progress_bars()


def _explain(error: Exception, wanted: Wanted, cache: Path) -> str:
    name, status = wanted.repository, getattr(_response(error), "status_code", None)
    access = "check that HF_TOKEN is valid and may read it" if _token() else "set HF_TOKEN to a token that may read it"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its Hub page, and {access}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {wanted.revision!r}. Set --revision to one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"{name} is neither a local folder nor a Hub repository that can be read. "
            f"Check --model-id; if the repository is private, {access}."
        )
    if isinstance(error, errors.SafetensorsParsingError):
        return f"{name} has weights with a corrupt header. Try another --revision."
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
        return f"The cache {cache} cannot be written: {error.strerror}. Set --huggingface-hub-cache to another folder."
    cause = f"HTTP status {status}" if status else type(error).__name__
    return (
        f"{name} is not a local folder, and downloading it from the Hub failed ({cause}). "
        "Check --model-id and the network, and start again: the files that arrived are kept."
    )
