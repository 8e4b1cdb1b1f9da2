"""What goes into the engine and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tgi_backends.common.errors import RequestError as RequestError
from tgi_backends.options.sampling import SamplingParams
from tgi_backends.specs.vision import ImageFile

FinishReason = Literal["length", "eos_token", "stop_sequence", "error"]


class EngineStopped(RuntimeError):
    """No request can be served any more by this process. Its successor may serve them."""


@dataclass(frozen=True)
class Request:
    id: int  # unique among the engine's open requests
    prompt_ids: tuple[int, ...]
    sampling: SamplingParams
    generated_ids: tuple[int, ...] = ()  # output that the sender already has; generation goes on after it
    adapter_id: str | None = None
    priority: int = 0  # lower goes first
    images: Sequence[bytes | ImageFile] = ()  # files, in the order of their tokens in the prompt


class Token(NamedTuple):
    id: int
    logprob: float
    text: str
    special: bool
    top: tuple["Token", ...] = ()


class Finish(NamedTuple):
    reason: FinishReason
    text: str  # the whole output, or for an error its message
    generated_tokens: int
    seed: int | None = None  # only if the request sampled
    invalid: bool = False  # the error is the request's fault, not the server's


class Prefill(NamedTuple):
    """How a request got to its first token."""

    queue_seconds: float  # from `Engine.add` to the start of its first step, with the compiling of its grammar
    seconds: float  # from then to its first token
    cached_tokens: int  # of its prompt, taken from the prefix cache


@dataclass(slots=True)
class Output:
    """What a request has produced since it was last read. Only an error can finish without a token."""

    tokens: list[Token] = field(default_factory=list)
    prompt_tokens: list[Token] | None = None  # once, with the first token, if asked for; the first logprob is NaN
    finish: Finish | None = None
    prefill: Prefill | None = None  # once, with the first token


class StepTime(NamedTuple):
    seconds: float  # from scheduling, or the end of the step before, until its results were on the host
    delivery_seconds: float  # turning them into text and handing them on
    prompts: int  # sequences that had a chunk of their prompt in it
    decoded: int  # sequences that were decoding in it


class EngineStats(NamedTuple):
    waiting: int
    running: int
    slots_in_use: int
    slots_cached: int
    slots: int
    prompt_tokens: int  # of all requests admitted so far
    prefix_hit_tokens: int  # how many of those came from the prefix cache
    preemptions: int
    draft_tokens: int
    accepted_draft_tokens: int
