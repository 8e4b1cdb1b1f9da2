"""The sequences that one HTTP request generates, between the batcher that fills them and the route that reads them."""

import asyncio
import time

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.errors import ApiError


class Sequence:
    def __init__(self, job: "Job", request: pb.Request) -> None:
        self.job = job
        self.request = request
        self.generations: list[pb.Generation] = []  # a stream takes them out as it goes
        self.end: pb.GeneratedText | None = None
        self.sent_at = self.first_token_at = self.ended_at = 0.0
        self.started_at = 0.0  # when the model began on it, which is known with its first token
        self.cached_tokens = 0
        self.crashes = 0
        self.overtaken = 0  # at the head of the router's queue
        self._taken: list[int] = []  # the token ids of the generations that were taken out

    @property
    def prompt_length(self) -> int:
        return len(self.request.input_ids)

    @property
    def result(self) -> pb.GeneratedText:
        assert self.end is not None
        return self.end

    @property
    def generated_tokens(self) -> int:
        if self.end:
            return self.end.generated_tokens
        return len(self._taken) + sum(len(generation.tokens.ids) for generation in self.generations)

    @property
    def finish_reason(self) -> str:
        return pb.FinishReason.Name(self.result.finish_reason).removeprefix("FINISH_REASON_").lower()

    def begin(self, first: pb.FirstToken, now: float) -> None:
        """The shard gives durations, since its clock may not be ours."""
        self.first_token_at, self.cached_tokens = now, first.cached_tokens
        self.started_at = min(self.sent_at + first.queue_seconds, now)

    def take(self) -> list[pb.Generation]:
        taken, self.generations = self.generations, []
        for generation in taken:
            self._taken += generation.tokens.ids[:]
        return taken

    def remaining_request(self) -> pb.Request:
        """What makes a shard go on from the last token that has arrived."""
        if not self.crashes:
            return self.request
        request = pb.Request(generated_ids=self._taken)
        request.MergeFrom(self.request)
        for generation in self.generations:
            request.generated_ids.extend(generation.tokens.ids)
        if request.generated_ids:
            request.prefill_logprobs = False  # they came with the first token
        return request

    def mean_logprob(self) -> float:
        return sum(sum(generation.tokens.logprobs) for generation in self.generations) / self.result.generated_tokens


class Job:
    def __init__(self, requests: list[pb.Request], streams: bool) -> None:
        self.streams = streams  # if not, its reader sleeps until the end
        self.sequences = [Sequence(self, request) for request in requests]
        self.unfinished = len(requests)
        self.error: ApiError | None = None
        self.queued_at = time.monotonic()
        self._changed = asyncio.Event()

    def answer_tokens(self) -> int:
        """The most that the finished job's answer can list, with scored prompts and alternatives."""
        return sum(
            (one.result.generated_tokens + one.prompt_length * one.request.prefill_logprobs)
            * (one.request.top_n_tokens + 1)
            for one in self.sequences
        )

    def wake(self) -> None:
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.wake()

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def finished(self) -> list[Sequence]:
        while self.unfinished and not self.error:
            await self.changed()
        if self.error:
            raise self.error
        return self.sequences
