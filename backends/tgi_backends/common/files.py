"""Reading a model folder's small files, however they were saved."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from tgi_backends.common.errors import LoadError

FETCH_AGAIN = "Download or copy it again."
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_TEXT = 1 << 28  # bytes; eight times the largest tokenizer.json


def as_path(text: str | Path) -> Path:
    """An absolute path, with `~` expanded. Links are not followed: in the Hub's cache they lead to bare hashes."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib's raises for an unknown user)


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """Open a model's file, with a clear error if it is missing, unreadable or a Git LFS pointer."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise LoadError(f"{path} cannot be read: it is not a regular file. Put the file itself there.")
        with path.open("rb") as file:
            start = file.read(64)
            if _LFS_POINTER in start:
                raise LoadError(
                    f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}."
                )
            file.seek(0)
            yield file
    except FileNotFoundError:
        state = "is a link to a file that does not exist" if path.is_symlink() else "is missing"
        raise LoadError(f"{path} {state}. {FETCH_AGAIN}") from None
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror or error}. Check its type and permissions.") from None


def is_present(path: Path) -> bool:
    """A dangling link counts, so that reading it says what is wrong."""
    try:
        path.lstat()
    except PermissionError:
        raise LoadError(f"{path.parent} cannot be read. Give this user permission to read it.") from None
    except (OSError, ValueError):
        return False
    return True


def read_bytes(path: Path) -> bytes:
    with open_binary(path) as file:
        if (size := path.stat().st_size) > _LARGEST_TEXT:
            raise LoadError(f"{path} has {size:,} bytes, too many for a file of its kind. {FETCH_AGAIN}")
        return file.read()


def read_text(path: Path) -> str:
    """Read UTF-8, dropping a byte order mark and Windows line ends."""
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from None


def read_json(path: Path) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        # JSON can spell half of a surrogate pair, which tokenizers refuse. Writing it out again replaces those.
        value = json.loads(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from None
    except json.JSONDecodeError as error:
        raise LoadError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Correct it or download it again."
        ) from None
    except (RecursionError, ValueError):  # too deep, or a number of thousands of digits
        value = None
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold one JSON object. Correct it or download it again.")
    return value


def _not_utf8(path: Path, error: UnicodeDecodeError) -> LoadError:
    return LoadError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.")


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_present(path) else {}


def stays_inside(name: object) -> bool:
    """Whether a relative file name from an index or a listing stays in its folder, going by the name alone."""
    if not isinstance(name, str) or not name or "\0" in name or "\\" in name:
        return False
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def some_of(names: list[str], shown: int = 5) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
