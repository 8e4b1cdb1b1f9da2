"""How a route describes itself to the pipeline, which then does all the waiting, counting and sending.

A route is one plain function: it takes a typed body, and returns the work to do with the way to write its result.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from starlette.responses import Response

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Job
from tgi_router.http.bodies import Body
from tgi_router.http.errors import ApiError
from tgi_router.service import Service

T = TypeVar("T")

BYTES_PER_TOKEN = 8  # writing one token of an answer costs about as much as tokenising this many bytes


class Deferred(NamedTuple, Generic[T]):
    """Work for another thread, if it is large."""

    size: int  # it costs about as much as tokenising this many bytes
    work: Callable[[], T]


class Written(NamedTuple):
    content: Any  # for JSON
    prompt_tokens: int
    generated_tokens: int


class Answer(NamedTuple):
    """Generate, and answer when all of the job has finished."""

    job: Job
    characters: int  # of the prompts
    write: Callable[[], Written]
    echoed_tokens: int = 0  # that the answer lists beyond the job's own


class Stream(NamedTuple):
    """Generate, and send server-sent events as tokens come."""

    job: Job
    characters: int
    write: Callable[[], bytes]  # the events for what has come since the last call
    # Asked before each `write` until it gives None, for events that are too large to write between others' tokens.
    next_large: Callable[[], Deferred[bytes] | None] | None = None


class Vectors(NamedTuple):
    """Embed the inputs."""

    inputs: list[pb.TokenIds]
    dimensions: int | None
    normalize: bool
    write: Callable[[np.ndarray], Any]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(tokens.ids) for tokens in self.inputs)


class Command(NamedTuple):
    """Change what the server serves."""

    run: Callable[[], Awaitable[Response]]


Work = Answer | Stream | Vectors | Command | Deferred[Response]  # the last needs no model


class Dialect(NamedTuple):
    """How an API words its errors and frames its streams."""

    refusal: Callable[[ApiError], Response]
    error_event: Callable[[ApiError], bytes]
    last_event: bytes = b""
    # A stream's HTTP status waits for the first token or error, since only the shard can refuse a bad grammar.
    delays_status: bool = False
    key_header: str | None = None  # may hold the API key, in place of `Authorization`


class Route(NamedTuple):
    dialect: Dialect
    body: type[Body]
    # Takes the service, the body and, if it names any, its `Images`. On another thread, if the body is large.
    translate: Callable[..., Work]
    counted: bool = True  # in the `tgi_request_*` metrics
    # Replaces the dialect's refusal once the body has been read.
    refusal: Callable[[Service, Any, ApiError], Response] | None = None
    image_urls: Callable[[Any], list[str]] | None = None  # of a body. Asked only if the model takes images


class Switch(NamedTuple):
    """A path that serves several routes, and tells them apart by the parsed JSON."""

    dialect: Dialect  # until it has chosen
    choose: Callable[[Service, Any], Route]
