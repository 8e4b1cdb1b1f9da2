"""`/v1/completions`."""

from tgi_router.api.dialects import OPENAI
from tgi_router.api.openai.answers import CompletionChoice, CompletionLogprobs, Usage
from tgi_router.api.openai.envelopes import FINISH_REASONS, EnvelopeWriter, new_usage, token_name
from tgi_router.api.openai.requests import CompletionRequest
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.backend.jobs import Files, Job, Sequence
from tgi_router.http.errors import TooManyPrompts
from tgi_router.http.responses import HOLE, EventTemplate
from tgi_router.inputs.images import encode_with_images, markdown_urls
from tgi_router.inputs.infill import plan_infill
from tgi_router.inputs.prompts import as_list, prompt_texts
from tgi_router.inputs.validation import (
    build_requests,
    build_template,
    check_alternatives,
    count_echoed_scores,
    require,
)
from tgi_router.outputs.pieces import Piece, PieceReader, Scored
from tgi_router.pipeline.routes import BYTES_PER_TOKEN, Answer, Deferred, Route, Stream, Written
from tgi_router.service import Service
from tgi_router.settings import MAX_CHOICES
from tgi_router.slices import serialised


def completions(service: Service, body: CompletionRequest, images: Images = NO_IMAGES) -> Answer | Stream:
    """Continue one or more prompts."""
    infill = plan_infill(service, body.suffix) if body.suffix else None
    require(not (infill and body.echo), "`suffix` cannot be combined with `echo`")
    require(
        not (body.scores_prompt and service.model.has_encoder),
        "an encoder gives no logprobs for the prompt: leave out `echo` or `logprobs`",
    )
    starts_with_gap = infill and body.prompt == ""
    given: list[str | list[int]] = [""] if starts_with_gap else as_list(body.prompt)
    if len(given) > service.settings.max_client_batch_size:
        raise TooManyPrompts(str(service.settings.max_client_batch_size))
    n = body.count_choices()
    copies = max(n, body.best_of or 1)
    require(copies <= MAX_CHOICES, f"`best_of` must be > 0 and <= {MAX_CHOICES}. Given: {copies}")
    require(copies == n or not body.stream, "`best_of` > `n` is not supported when streaming tokens")
    service.check_sequence_count(len(given) * copies)
    top_n = int(body.logprobs or 0)
    check_alternatives(service, "logprobs", top_n)
    max_tokens = 1 if body.only_echoes else body.max_tokens  # the shard always generates, and that token is dropped
    end_ids = [*(body.stop_token_ids or ()), *(infill.end_ids if infill else ())]
    options = body.read_options(
        max_tokens, top_n, prompt_logprobs=body.scores_prompt, grammar=body.read_grammar(), stop_token_ids=end_ids
    )
    template = build_template(service, options)
    requests = []
    files: list[Files] = []
    for prompt in given:
        ids, own = (infill.around(service, prompt), ()) if infill else encode_with_images(service, prompt, images)
        requests += build_requests(service, template, options, ids, copies)
        files += [own] * copies
    needs_texts = body.echo or body.has_logprobs
    texts = prompt_texts(service, given, n if body.echo else 1) if needs_texts else [""] * len(given)
    echoed_scores = count_echoed_scores(requests, n)

    job = Job(requests, files)
    prompts = [_Prompt(service, text, job.sequences[i * copies : (i + 1) * copies]) for i, text in enumerate(texts)]
    writer = _Writer(service, body, job, prompts)
    characters = sum(len(prompt) for prompt in given if isinstance(prompt, str))
    if body.stream:
        return Stream(job, characters, writer.chunks, writer.next_scored_echo if body.scores_prompt else None)
    return Answer(job, characters, writer.whole, echoed_scores)


def _image_urls(body: CompletionRequest) -> list[str]:
    """With a `suffix`, Markdown is part of the code that is filled in."""
    return [] if body.suffix else markdown_urls(as_list(body.prompt))


COMPLETIONS = Route(OPENAI, CompletionRequest, completions, image_urls=_image_urls)


class _Prompt:
    def __init__(self, service: Service, text: str, sequences: list[Sequence]) -> None:
        self.text = text
        self.sequences = sequences
        self.scorer = sequences[0]  # the prompt's logprobs come with this one's first token
        self._reader = PieceReader(service.tokenizer, self.scorer, logprobs=True)
        self._logprobs: CompletionLogprobs | None = None

    @property
    def logprobs(self) -> CompletionLogprobs:
        """Not a `cached_property`: in Python 3.11 all instances share its lock, so requests would queue for it."""
        if self._logprobs:
            return self._logprobs
        scored = self._reader.score_prompt()
        logprobs = _write_logprobs(scored, _find_offsets(self.text, [one.chosen.data for one in scored]))
        if scored:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        self._logprobs = logprobs
        return logprobs


class _Choice:
    def __init__(
        self, service: Service, body: CompletionRequest, index: int, prompt: _Prompt, sequence: Sequence
    ) -> None:
        self.prompt = prompt
        self.sequence = sequence
        self.reader = PieceReader(service.tokenizer, sequence, body.has_logprobs, starts_text=service.model.has_encoder)
        self.must_echo = bool(body.echo)  # until its first piece is written
        self.template: EventTemplate | None = None  # of its chunks that hold only text
        self._body = body
        self._index = index
        self._offset = len(prompt.text)  # of its next token, in characters

    def write(self, piece: Piece) -> CompletionChoice:
        echoes, self.must_echo = self.must_echo, False
        text, scored, reason = Piece("", [], "length") if echoes and self._body.only_echoes else piece
        return {
            "index": self._index,
            "text": self.prompt.text + text if echoes else text,
            "logprobs": self._write_logprobs(scored, echoes) if self._body.has_logprobs else None,
            "finish_reason": FINISH_REASONS.get(reason),
        }

    def _write_logprobs(self, scored: list[Scored], echoes: bool) -> CompletionLogprobs:
        offsets = []
        for one in scored:
            offsets.append(self._offset)
            self._offset += one.characters
        own = _write_logprobs(scored, offsets)
        if not echoes:
            return own
        before = self.prompt.logprobs
        return {
            "tokens": before["tokens"] + own["tokens"],
            "token_logprobs": before["token_logprobs"] + own["token_logprobs"],
            "top_logprobs": before["top_logprobs"] + own["top_logprobs"],
            "text_offset": before["text_offset"] + offsets,
        }


class _Writer:
    def __init__(self, service: Service, body: CompletionRequest, job: Job, prompts: list[_Prompt]) -> None:
        self._service = service
        self._body = body
        self._job = job
        self._prompts = prompts
        model = job.sequences[0].request.adapter_id or service.settings.model_id
        self._envelope = EnvelopeWriter(service, "cmpl", "text_completion", model)
        self._chosen: list[_Choice] = []

    def whole(self) -> Written:
        choices = [serialised(choice.write(choice.reader.whole())) for choice in self._choices]
        return self._envelope.whole(choices, self._usage())

    def chunks(self) -> bytes:
        chunks = list(map(self._chunks_of, self._choices))
        if not self._job.unfinished and self._body.includes_usage:
            chunks.append(self._envelope.chunk([], self._usage()))
        return b"".join(chunks)

    def _chunks_of(self, choice: _Choice) -> bytes:
        if choice.must_echo:
            if self._body.scores_prompt:  # `next_scored_echo` writes its first chunks
                return b""
        elif (texts := choice.reader.take_texts()) is not None:
            if not choice.template:
                choice.template = EventTemplate(self._envelope.chunk([choice.write(Piece(HOLE, [], None))]))
            return choice.template.fill(texts)
        return b"".join(
            self._envelope.chunk([choice.write(piece)], self._own_usage(choice, piece))
            for piece in choice.reader.take()
        )

    def next_scored_echo(self) -> Deferred[bytes] | None:
        """The first chunks of a choice that has begun. They list the logprobs of the whole prompt."""
        due = (one for one in self._choices if one.must_echo and one.sequence.tokens)
        if not (choice := next((one for one in due if one.prompt.scorer.first_token_at), None)):
            return None
        pieces = choice.reader.take()  # now, since the event loop goes on adding tokens while another thread writes

        def write() -> bytes:
            return b"".join(
                self._envelope.chunk([serialised(choice.write(piece))], self._own_usage(choice, piece))
                for piece in pieces
            )

        # Counted for all choices, since they tend to begin in the same step.
        scores = len(self._choices) * choice.sequence.prompt_length * (choice.sequence.request.top_n_tokens + 1)
        return Deferred(scores * BYTES_PER_TOKEN, write)

    @property
    def _choices(self) -> list[_Choice]:
        """With `best_of`, which cannot stream, these are the `n` likeliest sequences of each prompt."""
        if self._chosen:
            return self._chosen
        n, choices = self._body.count_choices(), self._chosen
        for prompt in self._prompts:
            kept = prompt.sequences
            for sequence in sorted(kept, key=Sequence.mean_logprob, reverse=True)[:n] if len(kept) > n else kept:
                choices.append(_Choice(self._service, self._body, len(choices), prompt, sequence))
        return choices

    def _usage(self) -> Usage:
        prompt_tokens = sum(prompt.scorer.prompt_length for prompt in self._prompts)
        cached_tokens = sum(prompt.scorer.cached_tokens for prompt in self._prompts)
        return new_usage(prompt_tokens, 0 if self._body.only_echoes else self._job.generated_tokens, cached_tokens)

    def _own_usage(self, choice: _Choice, piece: Piece) -> Usage | None:
        """For a choice's last chunk, where TGI's clients look for it."""
        if not piece.finish_reason or self._body.includes_usage:
            return None
        sequence = choice.sequence
        generated_tokens = 0 if self._body.only_echoes else sequence.generated_tokens
        return new_usage(sequence.prompt_length, generated_tokens, sequence.cached_tokens)


def _write_logprobs(scored: list[Scored], offsets: list[int]) -> CompletionLogprobs:
    return {
        "tokens": [token_name(one.chosen) for one in scored],
        "token_logprobs": [one.chosen.logprob for one in scored],
        "top_logprobs": [_write_top(one) for one in scored],
        "text_offset": offsets,
    }


def _write_top(scored: Scored) -> dict[str, float]:
    """The best tokens and the chosen one. Of tokens that share a text, the likeliest stands."""
    top: dict[str, float] = {}
    for candidate in (*scored.top, scored.chosen):
        top.setdefault(token_name(candidate), candidate.logprob)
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
