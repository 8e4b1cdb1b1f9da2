"""What chat and completions share: a sequence read as pieces of text, and the envelope around them."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import orjson

from tgi_backends.text.tokenizer import Tokenizer
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.openai.answers import Envelope, FinishReason, Usage
from tgi_router.backend.jobs import Job, Sequence
from tgi_router.outputs.markers import StopFilter
from tgi_router.service import Service

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Candidate(NamedTuple):
    data: bytes
    logprob: float

    @property
    def name(self) -> str:
        """The token's text, or OpenAI's spelling of part of a character."""
        try:
            return self.data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.data)


class Scored(NamedTuple):
    chosen: Candidate
    top: list[Candidate]
    characters: int  # that it adds to the text


class Piece(NamedTuple):
    text: str
    scored: list[Scored]  # empty unless log-probabilities were asked for
    finish_reason: FinishReason | None


class ChoiceReader:
    """Special tokens and stop strings are left out of the text."""

    def __init__(self, tokenizer: Tokenizer, sequence: Sequence, stops: list[str], scores: bool) -> None:
        self._tokenizer = tokenizer
        self._sequence = sequence
        self._filter = StopFilter(stops, sequence.request.stopping_parameters.stop_until) if stops else None
        self._scores = scores
        self._characters = 0

    def whole(self) -> Piece:
        generations = self._sequence.generations if self._scores else []
        return self._last(
            [scored for generation in generations for scored in self.score(generation.tokens, generation.top_tokens)]
        )

    def pieces(self) -> Iterator[Piece]:
        """One for each token that has arrived."""
        generations = self._sequence.take()
        for generation in generations:
            tokens = generation.tokens
            scores = self.score(generation.tokens, generation.top_tokens) if self._scores else None
            texts, specials = tokens.texts[:], tokens.is_special[:]  # far cheaper than iterating over the fields
            last = len(texts) - 1 if self._sequence.end and generation is generations[-1] else -1
            for position, text in enumerate(texts):
                scored = [scores[position]] if scores else []
                if position == last:
                    yield self._last(scored)
                    return
                text = "" if specials[position] else text
                self._characters += len(text)
                yield Piece(self._filter.push(text, False) if self._filter else text, scored, None)

    def _last(self, scored: list[Scored]) -> Piece:
        end = self._sequence.result
        text = end.text[self._characters :]
        stopped = end.finish_reason != pb.FINISH_REASON_LENGTH
        if self._filter:
            text = self._filter.push(text, True)
            stopped |= self._filter.stopped
        return Piece(text, scored, "stop" if stopped else "length")

    def score(self, tokens: pb.Tokens, tops: Iterable[pb.Tokens]) -> list[Scored]:
        # The shard includes ties, where OpenAI gives exactly as many as were asked for.
        best = (self._candidates(top)[: self._sequence.request.top_n_tokens] for top in tops)
        return [
            Scored(chosen, next(best, []), 0 if special else len(text))
            for chosen, text, special in zip(self._candidates(tokens), tokens.texts, tokens.is_special, strict=True)
        ]

    def _candidates(self, tokens: pb.Tokens) -> list[Candidate]:
        return [
            Candidate(self._tokenizer.token_bytes(token), max(logprob, _LEAST_LOGPROB))
            for token, logprob in zip(tokens.ids, tokens.logprobs, strict=True)
        ]


def new_envelope(service: Service, prefix: str, kind: str, model: str) -> Envelope:
    return Envelope(
        id=f"{prefix}-{secrets.token_hex(12)}",
        object=kind,
        created=int(time.time()),
        model=model,
        system_fingerprint=service.fingerprint,
    )


def new_usage(prompt_tokens: int, completion_tokens: int) -> Usage:
    total = prompt_tokens + completion_tokens
    return Usage(prompt_tokens=prompt_tokens, completion_tokens=completion_tokens, total_tokens=total)


class ChunkWriter:
    """Writes a stream's events around an envelope that is serialised once."""

    def __init__(self, envelope: Envelope, job: Job, usage: Callable[[], Usage] | None) -> None:
        self._head = b"data: " + orjson.dumps(envelope)[:-1]
        self._job = job
        self._usage = usage

    def chunk(self, choice: Any, usage: Usage | None = None) -> bytes:
        return b'%b,"choices":[%b],"usage":%b}\n\n' % (self._head, orjson.dumps(choice), orjson.dumps(usage))

    def join(self, chunks: list[bytes]) -> bytes:
        if self._usage and not self._job.unfinished:
            chunks.append(b'%b,"choices":[],"usage":%b}\n\n' % (self._head, orjson.dumps(self._usage())))
        return b"".join(chunks)
