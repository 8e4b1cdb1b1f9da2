"""A call into pydantic or orjson holds the GIL, and so delays every stream. Long lists therefore go in slices."""

from collections.abc import Iterator
from typing import Any, TypeVar

import orjson

T = TypeVar("T")

SLICE_ITEMS = 1024


def slices(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + SLICE_ITEMS] for start in range(0, len(items), SLICE_ITEMS))


def serialised(value: Any) -> orjson.Fragment:
    """JSON to place in a larger answer. Lists are sliced at any depth of dictionaries, but not inside other lists."""
    if isinstance(value, dict):
        value = {key: serialised(item) if isinstance(item, dict | list) else item for key, item in value.items()}
    elif isinstance(value, list) and len(value) > SLICE_ITEMS:
        return orjson.Fragment(b"[%b]" % b",".join(orjson.dumps(part)[1:-1] for part in slices(value)))
    return orjson.Fragment(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))
