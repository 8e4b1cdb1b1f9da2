"""`/v1/completions`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from starlette.responses import Response

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.openai.answers import CompletionChoice, CompletionLogprobs, Usage
from tgi_router.api.openai.requests import CompletionRequest
from tgi_router.backend.jobs import Sequence
from tgi_router.http.errors import SuffixGiven, TooManyPrompts
from tgi_router.inputs.prompts import encode_prompt, prompt_texts
from tgi_router.inputs.validation import (
    build_requests,
    build_template,
    check_alternatives,
    count_echoed_scores,
    require,
)
from tgi_router.outputs.pieces import (
    ChoiceReader,
    ChunkWriter,
    Piece,
    Scored,
    new_envelope,
    new_usage,
)
from tgi_router.pipeline.context import RequestContext
from tgi_router.pipeline.events import EventStream
from tgi_router.service import Service
from tgi_router.settings import MAX_CHOICES
from tgi_router.slices import serialised


async def completions(context: RequestContext, value: Any) -> Response:
    """Continue one or more prompts."""
    body, service = await context.read(CompletionRequest, value), context.service
    context.reserve(1)
    prompts = _read_prompts(service, body)
    choices = body.count_choices()
    copies = max(choices, body.best_of or 1)
    require(copies <= MAX_CHOICES, f"`best_of` must be > 0 and <= {MAX_CHOICES}. Given: {copies}")
    require(copies == choices or not body.stream, "`best_of` > `n` is not supported when streaming tokens")
    context.reserve(len(prompts) * copies)
    requests, texts = await context.prepare(lambda: _read_requests(service, body, prompts, copies))
    echoed_scores = count_echoed_scores(requests, choices)
    job = context.start(requests, bool(body.stream))
    groups = [job.sequences[start : start + copies] for start in range(0, len(requests), copies)]
    scorers = job.sequences[::copies]
    envelope = new_envelope(service, "cmpl", "text_completion", requests[0].adapter_id or service.settings.model_id)
    characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))

    def usage() -> Usage:
        return new_usage(
            sum(group[0].prompt_length for group in groups), sum(_generated(body, one) for one in job.sequences)
        )

    if not body.stream:
        await job.finished()
    if copies > choices:
        groups = await context.write(lambda: [sorted(one, key=Sequence.mean_logprob, reverse=True) for one in groups])
    writers = _new_writers(service, body, [group[:choices] for group in groups], scorers, texts)
    if body.stream:
        chunks = ChunkWriter(envelope, job, usage if body.includes_usage else None)

        def write() -> bytes:
            return chunks.join([chunk for writer in writers for chunk in writer.stream(chunks)])

        echoes = partial(_write_echoes, service, list(writers), chunks) if body.echo and _scores(body) else None
        return EventStream(context, job, characters, write, echoes)
    used = usage()
    written = await service.write(
        job.answer_tokens() + echoed_scores, lambda: [serialised(writer.whole()) for writer in writers]
    )
    answer = {**envelope, "choices": written, "usage": used}
    return context.timed_response(answer, characters, used["prompt_tokens"], used["completion_tokens"])


def _new_writers(
    service: Service, body: CompletionRequest, groups: list[list[Sequence]], scorers: list[Sequence], texts: list[str]
) -> list["_Choice"]:
    writers: list[_Choice] = []
    for group, scorer, text in zip(groups, scorers, texts, strict=True):
        echo = _Echo(service, scorer, text) if body.echo else None
        for sequence in group:
            writers.append(_Choice(service, len(writers), sequence, echo, len(text), body))
    return writers


async def _write_echoes(service: Service, due: list["_Choice"], chunks: ChunkWriter) -> bytes:
    """The first chunks of the choices that have begun, which leave `due`. None that has begun is left on return."""
    written = []
    while begun := next((writer for writer in due if writer.can_echo), None):
        due.remove(begun)
        written.append(await begun.stream_echo(service, chunks))
    return b"".join(written)


def _read_prompts(service: Service, body: CompletionRequest) -> list[str | list[int]]:
    if body.suffix:
        raise SuffixGiven
    require(body.prompt, "`inputs` cannot be empty")
    prompts: list[Any] = (
        [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt
    )
    if len(prompts) > service.settings.max_client_batch_size:
        raise TooManyPrompts(str(service.settings.max_client_batch_size))
    return prompts


def _read_requests(
    service: Service, body: CompletionRequest, prompts: list[str | list[int]], copies: int
) -> tuple[list[pb.Request], list[str]]:
    """Also returns each prompt's text, where the answer needs it."""
    check_alternatives(service, "logprobs", int(body.logprobs or 0))
    max_tokens = 1 if _only_echoes(body) else body.max_tokens  # the shard always generates
    options = body.read_options(max_tokens, int(body.logprobs or 0), prompt_logprobs=bool(body.echo) and _scores(body))
    template = build_template(service, options)
    requests = []
    for prompt in prompts:
        requests += build_requests(service, template, options, encode_prompt(service, prompt), copies)
    if not (body.echo or _scores(body)):
        return requests, [""] * len(prompts)
    return requests, prompt_texts(service, prompts, body.count_choices() if body.echo else 1)


def _only_echoes(body: CompletionRequest) -> bool:
    return bool(body.echo) and body.max_tokens == 0


def _scores(body: CompletionRequest) -> bool:
    return body.logprobs is not None and body.logprobs is not False


def _generated(body: CompletionRequest, sequence: Sequence) -> int:
    return 0 if _only_echoes(body) else sequence.result.generated_tokens


class _Echo:
    """A prompt as all of its choices repeat it, with the scores that one of its sequences brings."""

    def __init__(self, service: Service, scorer: Sequence, text: str) -> None:
        self.text = text
        self._scorer = scorer
        self._reader = ChoiceReader(service.tokenizer, scorer, [], True)
        self._first: pb.Generation | None = None
        self._logprobs: CompletionLogprobs | None = None

    def first_generation(self) -> pb.Generation | None:
        """Kept, since a stream takes it out of the sequence."""
        if self._first is None and self._scorer.generations:
            self._first = self._scorer.generations[0]
        return self._first

    @property
    def logprobs(self) -> CompletionLogprobs:
        if self._logprobs is None:
            first = self.first_generation()
            assert first
            scored = self._reader.score(first.prefill_tokens, first.prefill_top_tokens)
            self._logprobs = _write_logprobs(scored, _find_offsets(self.text, [one.chosen.data for one in scored]))
            if scored:  # nothing predicts the first token
                self._logprobs["token_logprobs"][0] = self._logprobs["top_logprobs"][0] = None
        return self._logprobs


class _Choice:
    def __init__(
        self, service: Service, index: int, sequence: Sequence, echo: _Echo | None, offset: int, body: CompletionRequest
    ) -> None:
        self._index = index
        self._sequence = sequence
        self._body = body
        self._scores = _scores(body)
        self._reader = ChoiceReader(service.tokenizer, sequence, body.stops, self._scores)
        self._echo = echo  # until it is written
        self._offset = offset

    def whole(self) -> CompletionChoice:
        return self._write(self._reader.whole())

    def stream(self, chunks: ChunkWriter) -> Iterator[bytes]:
        if self._echo and self._scores:  # `stream_echo` comes first
            return
        for piece in self._reader.pieces():
            yield chunks.chunk(self._write(piece), self._usage() if piece.finish_reason else None)

    @property
    def can_echo(self) -> bool:
        return bool(self._echo and self._echo.first_generation() and self._sequence.generations)

    async def stream_echo(self, service: Service, chunks: ChunkWriter) -> bytes:
        pieces = list(self._reader.pieces())  # here, since the batcher goes on adding to the sequence

        def write() -> bytes:
            return b"".join(
                chunks.chunk(serialised(self._write(piece)), self._usage() if piece.finish_reason else None)
                for piece in pieces
            )

        # Counted for all choices, since they tend to begin in the same step.
        alike = len(self._sequence.job.sequences)
        return await service.write(
            alike * self._sequence.prompt_length * (self._sequence.request.top_n_tokens + 1), write
        )

    def _usage(self) -> Usage | None:
        """For a choice's last chunk, where TGI's clients look for it."""
        if self._body.includes_usage:
            return None
        return new_usage(self._sequence.prompt_length, _generated(self._body, self._sequence))

    def _write(self, piece: Piece) -> CompletionChoice:
        text, scored, reason = piece
        echo, self._echo = self._echo, None
        if echo:
            if _only_echoes(self._body):
                text, scored, reason = "", [], "length"
            text = echo.text + text
        logprobs = self._write_logprobs(echo, scored) if self._scores else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _write_logprobs(self, echo: _Echo | None, scored: list[Scored]) -> CompletionLogprobs:
        offsets = []
        for one in scored:
            offsets.append(self._offset)
            self._offset += one.characters
        own = _write_logprobs(scored, offsets)
        if not echo:
            return own
        return {
            "tokens": echo.logprobs["tokens"] + own["tokens"],
            "token_logprobs": echo.logprobs["token_logprobs"] + own["token_logprobs"],
            "top_logprobs": echo.logprobs["top_logprobs"] + own["top_logprobs"],
            "text_offset": echo.logprobs["text_offset"] + offsets,
        }


def _write_logprobs(scored: list[Scored], offsets: list[int]) -> CompletionLogprobs:
    return {
        "tokens": [one.chosen.name for one in scored],
        "token_logprobs": [one.chosen.logprob for one in scored],
        "top_logprobs": [_write_top(one) for one in scored],
        "text_offset": offsets,
    }


def _write_top(scored: Scored) -> dict[str, float]:
    """The best tokens and the chosen one. Of tokens that share a text, the likeliest stands."""
    top: dict[str, float] = {}
    for candidate in (*scored.top, scored.chosen):
        top.setdefault(candidate.name, candidate.logprob)
    return top


def _find_offsets(prompt: str, tokens: list[bytes]) -> list[int]:
    """In characters. The tokenizer may have added a token, or a space to one, that the prompt lacks."""
    data = prompt.encode()
    offsets, position, characters = [], 0, 0
    for token in tokens:
        offsets.append(characters)
        found = next((form for form in (token, token.removeprefix(b" ")) if data.startswith(form, position)), b"")
        position += len(found)
        characters += sum(byte & 0xC0 != 0x80 for byte in found)  # the bytes that begin a character
    return offsets
