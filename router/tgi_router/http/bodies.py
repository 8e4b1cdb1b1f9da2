"""A request's bytes become a typed body, or an error with the status and words that TGI would give."""

import threading
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import Receive

from tgi_router.http.errors import BodyError, Overloaded
from tgi_router.settings import MAX_JSON_STRUCTURES
from tgi_router.slices import SLICE_ITEMS, slices


def _validate_in_slices(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, list) or len(value) <= SLICE_ITEMS:
        return validate(value)
    valid: list[Any] = []
    for part in slices(value):
        try:
            valid += validate(part)
        except ValidationError as failure:
            errors: list[Any] = failure.errors()
            for error in errors:
                error["loc"] = (len(valid) + error["loc"][0], *error["loc"][1:])
            raise ValidationError.from_exception_data(failure.title, errors) from None
    return valid


IN_SLICES = WrapValidator(_validate_in_slices)
Count = Annotated[int, Field(ge=0, lt=2**32)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63, description="Lower goes first")]
# Without `fail_fast`, a million wrong items would each get an error of their own.
TokenIds = Annotated[list[Count], Field(fail_fast=True), IN_SLICES]
Prompts = str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True), IN_SLICES]  # one, or several
Strings = Annotated[list[str], Field(fail_fast=True), IN_SLICES]
Biases = Annotated[dict[str, float], Field(fail_fast=True)]

_BOM = b"\xef\xbb\xbf"
_SMALL_BODY_BYTES = 65_536  # never refused for the sake of larger ones
_VALUE_BYTES = 64  # the memory that a parsed JSON value takes, even one as short as `0,`
_PARSING_LARGE = threading.Lock()


class Body(BaseModel):
    """Unknown fields are ignored, and no value is converted to another type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


B = TypeVar("B", bound=Body)


class BodyBudget:
    """Bytes for all large bodies together. --max-concurrent-requests cannot bound them: it counts a body once read."""

    def __init__(self, size: int) -> None:
        self.free = self._size = size

    def take(self, size: int, held: int) -> int:
        """Grow what a request holds from `held` to a body of `size` bytes. Returns what it holds then."""
        if size <= _SMALL_BODY_BYTES:
            return held
        size = min(size, self._size)
        if size - held > self.free:
            raise Overloaded
        self.free -= size - held
        return size


async def read_body(headers: Headers, receive: Receive, limit: int, grown: Callable[[int], None]) -> bytes | None:
    """None if the client left. `grown` is told the size so far, and then what a large body will take when parsed."""
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (media_type == "application/json" or (media_type.startswith("application/") and media_type[-5:] == "+json")):
        raise BodyError(415, "Expected request with `Content-Type: application/json`")
    too_large = BodyError(
        413, f"Failed to buffer the request body: length limit exceeded ({limit} bytes)", flag="--payload-limit"
    )
    if int(headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message["body"]
        if len(body) > limit:
            raise too_large
        grown(len(body))
        if not message.get("more_body"):
            if len(body) > _SMALL_BODY_BYTES:
                grown(len(body) + _VALUE_BYTES * sum(body.count(mark) for mark in (b",", b"[", b"{")))
            return bytes(body)


def parse_json(body: bytes) -> Any:
    if len(body) <= _SMALL_BODY_BYTES:
        return _parse_json(body)
    # This is a worker thread, but parsing holds the GIL. So large bodies go one at a time, each with as long a pause.
    with _PARSING_LARGE:
        started = time.monotonic()
        try:
            return _parse_json(body)
        finally:
            time.sleep(time.monotonic() - started)


def _parse_json(body: bytes) -> Any:
    # Parsing holds the GIL, and so delays every stream, for a time that grows with this count.
    if _count_structures(body) > MAX_JSON_STRUCTURES:
        outside_strings = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
        if _count_structures(outside_strings) > MAX_JSON_STRUCTURES:
            raise BodyError(413, f"The body has more than {MAX_JSON_STRUCTURES} arrays, objects and keys.")
    try:
        return from_json(body.removeprefix(_BOM), allow_inf_nan=False)
    except ValueError as error:
        raise BodyError(400, f"Failed to parse the request body as JSON: {error}") from None


def _count_structures(text: bytes) -> int:
    return sum(text.count(mark) for mark in (b"[", b"{", b":"))


def read_as(kind: type[B], value: Any, takes_images: bool = False) -> B:
    try:
        return kind.model_validate(value, context={"takes_images": takes_images})
    except ValidationError as failure:
        # Of a union's alternatives, the one that got furthest is the one that the sender meant.
        errors = failure.errors(include_url=False, include_input=False)
        error = max(errors, key=lambda error: _progress(error["loc"]))
        place = _locate(value, error["loc"], error["type"] == "missing") or "body"
        reason = "Input should be an object" if error["type"] == "model_type" else error["msg"][:300]
        raise BodyError(422, f"Failed to deserialize the JSON body into the target type: {place}: {reason}") from None


def _progress(steps: tuple[int | str, ...]) -> tuple[list[int], int]:
    """Orders errors by how far into the value they lie."""
    return [step for step in steps if isinstance(step, int)], len(steps)


def _locate(value: Any, steps: tuple[int | str, ...], missing: bool) -> str:
    """The path as the sender wrote it, without pydantic's names for the members of unions."""
    path = ""
    for position, step in enumerate(steps, start=1):
        if isinstance(step, int) and isinstance(value, list):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (missing and position == len(steps))):
            path, value = f"{path}.{step}", value.get(step)
    return path.lstrip(".")[:200]
