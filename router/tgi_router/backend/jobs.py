"""What one HTTP request generates. The dispatcher adds tokens to it, and the answer is written from them."""

import asyncio
from collections.abc import Callable

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.errors import ApiError

# Id, logprob, text, and whether it is special. A plain tuple is quick to make, and the garbage collector skips it.
Token = tuple[int, float, str, bool]
Files = tuple[bytes, ...]  # of a prompt's images, in order


def read_tokens(message: pb.Tokens) -> list[Token]:
    # Slicing a field is far cheaper than iterating over it.
    return list(zip(message.ids[:], message.logprobs[:], message.texts[:], message.is_special[:], strict=True))


class Sequence:
    """One output for one prompt. Times are on `time.monotonic`, and 0 until they are known."""

    def __init__(self, job: "Job", request: pb.Request, images: Files) -> None:
        self.job = job
        self.request = request
        self.images = images  # apart from the request, which would copy them for each choice
        self.tokens: list[Token] = []  # a stream takes them out as it goes
        self.top_tokens: list[pb.Tokens] = []  # the top-n tokens at each of those positions, if asked for
        self.prompt_scores = pb.Generation()  # the prompt's logprobs, in `prefill_tokens` and `prefill_top_tokens`
        self.end: pb.GeneratedText | None = None
        self.sent_at = self.started_at = self.first_token_at = self.ended_at = 0.0
        self.cached_tokens = 0  # of its prompt, found in the prefix cache
        self.crashes = 0  # of the shards, while it ran
        self.overtaken = 0  # times, while it was the oldest in the router's queue
        self._taken_ids: list[int] = []

    @property
    def prompt_length(self) -> int:
        return len(self.request.input_ids)

    @property
    def result(self) -> pb.GeneratedText:
        assert self.end is not None
        return self.end

    @property
    def generated_tokens(self) -> int:
        return self.end.generated_tokens if self.end else len(self._taken_ids) + len(self.tokens)

    @property
    def finish_reason(self) -> str:
        """`length`, `eos_token` or `stop_sequence`."""
        return pb.FinishReason.Name(self.result.finish_reason).removeprefix("FINISH_REASON_").lower()

    def begin(self, details: pb.Generation, now: float) -> None:
        """Its first token has come. The shard tells how long it queued, since the shard's clock may not be ours."""
        self.first_token_at, self.cached_tokens = now, details.first_token.cached_tokens
        self.started_at = min(self.sent_at + details.first_token.queue_seconds, now)
        if self.request.prefill_logprobs:
            self.prompt_scores = details

    def take(self) -> tuple[list[Token], list[pb.Tokens]]:
        """The tokens that have come since the last call, and their alternatives."""
        taken = self.tokens, self.top_tokens
        for token in self.tokens:
            self._taken_ids.append(token[0])
        self.tokens, self.top_tokens = [], []
        return taken

    def remaining_request(self) -> pb.Request:
        """The request to send. After a restart it carries the output so far, so that the shard resumes from there."""
        if not self.first_token_at:
            return self.request
        request = pb.Request(generated_ids=self._taken_ids + [token[0] for token in self.tokens])
        request.MergeFrom(self.request)
        request.prefill_logprobs = False  # they came with the first token
        return request

    def mean_logprob(self) -> float:
        return sum(token[1] for token in self.tokens) / self.generated_tokens


class Job:
    """A request's sequences, one for each prompt and choice. If one fails, all do."""

    def __init__(self, requests: list[pb.Request], images: list[Files] | None = None) -> None:
        """`images` has those of each request."""
        self.sequences = [Sequence(self, *pair) for pair in zip(requests, images or [()] * len(requests), strict=True)]
        self.unfinished = len(requests)
        self.error: ApiError | None = None
        # Called when tokens have come. A stream sets it; other readers wake only at the end.
        self.on_tokens: Callable[[], None] | None = None
        self.queued_at = 0.0
        self._changed = asyncio.Event()

    @property
    def generated_tokens(self) -> int:
        return sum(sequence.generated_tokens for sequence in self.sequences)

    def answer_tokens(self) -> int:
        """The most tokens that the finished job's answer can list, with prompt logprobs and top-n tokens."""
        return sum(
            (one.generated_tokens + one.prompt_length * one.request.prefill_logprobs) * (one.request.top_n_tokens + 1)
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

    async def finished(self) -> None:
        while self.unfinished and not self.error:
            await self.changed()
        if self.error:
            raise self.error
