"""The kinds of value that options have. Each reads what a person typed, or what a Python caller passed."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin
from urllib.parse import urlsplit

from tgi_backends.common.settings import BOOLEANS

# TGI's launcher passes its own level on, in Rust's spelling.
_LOG_LEVELS = {name: name for name in ("TRACE", "DEBUG", "INFO", "SUCCESS", "WARNING", "ERROR", "CRITICAL")}
_LOG_LEVELS |= {"WARN": "WARNING", "OFF": "CRITICAL"}


class BadNumber(ValueError):
    """What TGI's launcher would report as a usage error."""


class Kind(NamedTuple):
    expected: str  # completes "It must be ..."
    read: Callable[[Any], Any]  # raises ValueError, TypeError or KeyError for a bad value
    metavar: str = "TEXT"
    write: Callable[[Any], str] = str  # gives text that `read` turns back into the value


def _number(value: Any, least: float = -math.inf, most: float = math.inf, whole: bool = False) -> float:
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise BadNumber from None
    if isinstance(value, bool) or not least <= number <= most or (whole and not number.is_integer()):
        raise BadNumber
    return int(number) if whole else number


def count(least: int = 1, most: int = 2**32 - 1) -> Kind:
    return Kind(f"a whole number from {least} to {most}", lambda value: _number(value, least, most, whole=True), "N")


def number(expected: str, allows: Callable[[float], bool]) -> Kind:
    def read(value: Any) -> float:
        if not allows(result := _number(value)):
            raise ValueError
        return result

    return Kind(expected, read, "X")


def choice(*names: str) -> Kind:
    expected, known = f"{', '.join(names[:-1])} or {names[-1]}", {name: name for name in names}
    return Kind(expected, lambda value: known[WORD.read(value)], "NAME")


def _words(value: Any) -> list[Any]:
    """The items of a list, or of a text with commas or spaces between them."""
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in str(item).replace(",", " ").split()]


def _batch_sizes(value: Any) -> tuple[int, ...]:
    sizes = {int(word.removesuffix(".0")) for word in _words(value)}
    if min(sizes, default=0) < 0:
        raise ValueError
    return tuple(sorted(sizes - {0}))


def _host(word: str) -> str:
    """`host` or `host:port`, as a URL spells it. A whole URL stands for its host."""
    word = f"[{word}]" if word.count(":") > 1 and not {"[", "/"} & set(word) else word
    url = urlsplit(word if "//" in word else f"//{word}")
    if not url.hostname or "*" in url.hostname:
        raise ValueError
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname.encode("idna").decode()
    return f"{host}:{url.port}" if url.port else host


def _folders(value: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping):
        raise TypeError
    return tuple((str(id), str(path)) for id, path in value.items())


TEXT = Kind("text", lambda value: str(value).strip())
WORD = Kind("text", lambda value: TEXT.read(value).lower())
BOOLEAN = Kind("true or false", lambda value: BOOLEANS[WORD.read(value)], "BOOL")
NOT_NEGATIVE = Kind("a number, 0 or more", lambda value: _number(value, least=0), "X")
FINITE = number("a number", math.isfinite)
POSITIVE = number("a number above 0", lambda value: 0 < value < math.inf)
FRACTION = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
LOG_LEVEL = Kind("a level", lambda value: _LOG_LEVELS.get(TEXT.read(value).upper(), "INFO"), "NAME")
BATCH_SIZES = Kind(
    "batch sizes separated by commas, or 0 for none",
    _batch_sizes,
    "LIST",
    lambda sizes: ",".join(map(str, sizes)) or "0",
)
# Routers compare them exactly with what browsers send, which is in lower case and has no final slash.
ORIGINS = Kind("origins", lambda value: tuple(word.lower().rstrip("/") for word in _words(value)), "URL", ",".join)
HOSTS = Kind("hosts, each with or without a port", lambda value: tuple(map(_host, _words(value))), "HOST", ",".join)
FOLDERS = Kind("a mapping from ids to folders", _folders)
_DTYPES = {"auto": None, "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_DTYPES |= {name: name for name in _DTYPES.values() if name}
DTYPE = Kind("float16, bfloat16 or float32", lambda value: _DTYPES[WORD.read(value).removeprefix("torch.")], "NAME")


def kind_of(annotation: Any) -> Kind:
    """The kind of an option that names none. `X | None` has that of `X`."""
    if get_origin(annotation) is Literal:
        return choice(*get_args(annotation))
    if members := get_args(annotation):
        return kind_of(members[0])
    return {str: TEXT, bool: BOOLEAN, int: count(), float: FINITE}[annotation]
