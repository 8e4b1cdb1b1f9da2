"""Our engine on a model with random weights, and the kinds of traffic that it is timed under."""

import itertools
import random
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.random_model import random_model
from benchmarks.gpu.shapes import Shape
from tgi_backends.engine.engine import Engine
from tgi_backends.engine.rank import load_rank
from tgi_backends.engine.requests import Request
from tgi_backends.options.sampling import SamplingParams

_POLL = 0.015  # seconds, as the server leaves between its answers to the router


@dataclass
class Stream:
    """When one request was sent, and when each of its tokens was read."""

    length: int
    sent: float
    times: list[float] = field(default_factory=list)


class Client:
    """Greedy requests. The prompts are new each time, so no cache helps."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids = itertools.count()
        self._random = random.Random(0)
        self._open: dict[int, Stream] = {}

    def one(self, tokens: int) -> float:
        """Tokens a second of one request, after its first token."""
        stream = self._send(self._request(tokens, tokens))
        self._finish(pause=0)
        return (tokens - 1) / (stream.times[-1] - stream.times[0])

    def all_at_once(self, count: int, tokens: int) -> float:
        """Output tokens a second, with the time of the prompts included."""
        streams = list(map(self._send, [self._request(tokens, tokens) for _ in range(count)]))
        self._finish()
        return count * tokens / (max(stream.times[-1] for stream in streams) - streams[0].sent)

    def steady(self, count: int, tokens: int, per_second: float) -> list[Stream]:
        """Requests arrive at random times, whether or not the earlier ones are done."""
        requests = [self._request(tokens, tokens) for _ in range(count)]
        times = itertools.accumulate((self._random.expovariate(per_second) for _ in requests), initial=time.monotonic())
        due, streams = deque(zip(times, requests, strict=False)), []
        while due:
            while due and due[0][0] <= time.monotonic():
                streams.append(self._send(due.popleft()[1]))
            self._read(timeout=0)
            time.sleep(min(max(due[0][0] - time.monotonic(), 0), _POLL) if due else 0)
        self._finish()
        return streams

    def beside_a_long_prompt(self, count: int, tokens: int, prompt: int) -> tuple[float, float]:
        """Seconds: the longest that any of `count` running streams waits for a token, and the prompt's own wait."""
        long_request = self._request(prompt, 1)
        streams = [self._send(self._request(tokens, 2 * tokens)) for _ in range(count)]
        while not all(stream.times for stream in streams):
            self._read()
        long = self._send(long_request)
        self._finish(pause=0)
        pairs = (pair for stream in streams for pair in itertools.pairwise(stream.times))
        gaps = [later - earlier for earlier, later in pairs if later > long.sent]
        return max(gaps, default=float("nan")), long.times[0] - long.sent

    def _request(self, prompt: int, new_tokens: int) -> Request:
        ids = self._random.choices(range(self._engine.info.vocab_size), k=prompt)
        return Request(next(self._ids), tuple(ids), SamplingParams(max_new_tokens=new_tokens, ignore_eos=True))

    def _send(self, request: Request) -> Stream:
        stream = self._open[request.id] = Stream(request.sampling.max_new_tokens or 0, time.monotonic())
        self._engine.add(request)
        return stream

    def _read(self, timeout: float = 1) -> None:
        outputs, now = self._engine.take(list(self._open), timeout), time.monotonic()
        for request_id, output in outputs.items():
            stream = self._open[request_id]
            stream.times += [now] * len(output.tokens)
            if output.finish:
                if len(stream.times) != stream.length:
                    raise RuntimeError(f"A request ended early: {output.finish.text}")
                del self._open[request_id]

    def _finish(self, pause: float = _POLL) -> None:
        while self._open:
            self._read()
            time.sleep(pause)


@contextmanager
def serving(shape: Shape, device: torch.device, **kvargs: Any) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        rank = load_rank(random_model(shape, Path(folder), device) | kvargs)
    assert rank.engine
    try:
        yield Client(rank.engine)
    finally:
        rank.close()
