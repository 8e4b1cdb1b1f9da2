"""Closed-loop, streaming clients for any server with OpenAI's `/v1/completions`."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from typing import Any

import aiohttp
import numpy as np
import orjson

from benchmarks.workloads import Workload

_TIMEOUT = aiohttp.ClientTimeout(total=3600)


@dataclass
class Run:
    workload: Workload
    seconds: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token_delays: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        """The workload's figure, in tokens a second of its whole wall-clock time."""
        if self.workload.counts_all:
            return (self.prompt_tokens + self.generated_tokens) / self.seconds
        return (self.prompt_tokens if self.workload.counts_prompts else self.generated_tokens) / self.seconds

    @property
    def first_token_ms(self) -> float:
        return 1000 * float(np.median(self.first_token_delays))

    @property
    def p99_gap_ms(self) -> float:
        return 1000 * float(np.percentile(self.gaps or [0], 99))


def run_workload(url: str, workload: Workload, prompts: Sequence[str], *options: Mapping[str, Any]) -> Run:
    """Each of `options` in turn adds to or replaces the fields of the greedy request."""
    body = {
        "max_tokens": workload.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    bodies = ({**body, **own, "prompt": prompt} for prompt, own in zip(prompts, cycle(options or [{}])))
    run = asyncio.run(_run(f"{url.rstrip('/')}/v1/completions", workload, bodies))
    if run.generated_tokens != workload.requests * workload.new_tokens:
        raise SystemExit(f"{url} generated {run.generated_tokens} tokens for `{workload.name}`. Does it ignore EOS?")
    return run


async def _run(url: str, workload: Workload, bodies: Iterator[dict[str, Any]]) -> Run:
    run = Run(workload)
    # Some servers close a connection after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(timeout=_TIMEOUT, connector=connector) as session:

        async def client() -> None:
            for body in bodies:
                await _complete(session, url, body, run)

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(workload.clients)))
        run.seconds = time.perf_counter() - started
    return run


async def _complete(session: aiohttp.ClientSession, url: str, body: dict[str, Any], run: Run) -> None:
    started, arrivals, tail = time.perf_counter(), [], b""
    async with session.post(url, json=body) as response:
        # Only the end is parsed, since the client shares the server's cores.
        async for data in response.content.iter_any():
            arrivals += [time.perf_counter()] * data.count(b'"text"')
            tail = tail[-4096:] + data
    events = [line.removeprefix(b"data:") for line in tail.splitlines() if line.startswith(b"data:")]
    usage = next((orjson.loads(event)["usage"] for event in reversed(events) if b'"prompt_tokens"' in event), None)
    if not usage or not arrivals:
        raise SystemExit(f"{url} answered {response.status} with no usage: {tail[-500:].decode(errors='replace')}")
    run.prompt_tokens += usage["prompt_tokens"]
    run.generated_tokens += usage["completion_tokens"]
    run.first_token_delays.append(arrivals[0] - started)
    run.gaps += (later - earlier for earlier, later in pairwise(arrivals))
