"""Typed access to a mapping that a person may have written, such as a config.json."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import read_optional_json

BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN")  # the first that is set counts


def is_switched_on(variable: str) -> bool:
    return BOOLEANS.get(os.environ.get(variable, "").strip().lower(), False)


class Settings:
    """A null or empty value counts as absent. A key with no default is required."""

    def __init__(
        self, values: Mapping[str, Any], origin: str, labels: Mapping[str, str] | None = None, prefix: str = ""
    ) -> None:
        """`origin` is how errors name the mapping. They name a key by its label, or else with `prefix` before it."""
        self.values = values
        self.origin = origin
        self.labels = labels or {}
        self._prefix = prefix

    def has(self, key: str) -> bool:
        value = self.values.get(key)
        return value is not None and not (isinstance(value, str) and not value.strip())

    def first_of(self, *keys: str) -> str:
        """Of several names for one setting, the first that is set."""
        return next(filter(self.has, keys), keys[0])

    def with_defaults(self, **defaults: Any) -> "Settings":
        """Fill in keys that are absent, leaving an explicit null as it is."""
        return Settings({**defaults, **self.values}, self.origin, self.labels)

    def under(self, prefix: str) -> "Settings":
        """The keys that begin with `prefix`, without it."""
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Settings(values, self.origin, prefix=self._prefix + prefix)

    def refuse(self, key: str, reason: str, error: type[LoadError] = LoadError) -> NoReturn:
        state = f"is {reprlib.repr(self.values[key])}" if self.has(key) else "is missing"
        raise error(f"{self.labels.get(key, self._prefix + key)} in {self.origin} {state}: {reason}.")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 40) -> int:
        if default is not None and not self.has(key):
            return default
        value = _as_number(self.values.get(key))
        if value is None or value != int(value) or value < least:
            self.refuse(key, f"set it to a whole number of at least {least}")
        if value > most:
            self.refuse(key, f"set it to a whole number of at most {most}")
        return int(value)

    def optional_integer(self, key: str) -> int | None:
        return self.integer(key) if self.has(key) else None

    def number(self, key: str, default: float | None = None, *, above: float = 0.0, most: float = math.inf) -> float:
        if default is not None and not self.has(key):
            return default
        value = _as_number(self.values.get(key))
        if value is None or not above < value <= most:
            lower = f" above {above:g}" if math.isfinite(above) else ""
            upper = f" and at most {most:g}" if math.isfinite(most) else ""
            self.refuse(key, f"set it to a number{lower}{upper}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        if not self.has(key):
            return default
        value = BOOLEANS.get(str(self.values[key]).strip().lower())
        if value is None:
            self.refuse(key, "set it to true or false")
        return value

    def word(self, key: str, default: str = "") -> str:
        return str(self.values[key]).strip().lower() if self.has(key) else default

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> Any:
        """One of `choices` in any letter case, or `default`, which may be None, if the key is absent."""
        if not self.has(key):
            return default
        if self.word(key) not in choices:
            self.refuse(key, f"the supported values are {', '.join(choices)}")
        return self.word(key)

    def items(self, key: str) -> list[Any]:
        """A list; a single value stands for a list of one."""
        if not self.has(key):
            return []
        value = self.values[key]
        return list(value) if isinstance(value, list | tuple) else [value]

    def numbers(self, key: str) -> tuple[float, ...]:
        values = tuple(value for value in map(_as_number, self.items(key)) if value is not None and value >= 0)
        if len(values) != len(self.items(key)):
            self.refuse(key, "set it to a list of numbers, none negative")
        return values

    def integers(self, key: str) -> tuple[int, ...]:
        values = self.numbers(key)
        if any(value != int(value) for value in values):
            self.refuse(key, "set it to a list of whole numbers")
        return tuple(map(int, values))

    def section(self, key: str) -> "Settings":
        if self.has(key) and not isinstance(self.values[key], Mapping):
            self.refuse(key, "set it to an object or to null")
        return Settings(self.values[key] if self.has(key) else {}, f"{key} of {self.origin}")


def folder_settings(folder: Path, name: str) -> Settings:
    return Settings(read_optional_json(folder / name), str(folder / name))


def _as_number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
