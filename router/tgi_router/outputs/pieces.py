"""A sequence's tokens as pieces of text for a person to read: without special tokens, and cut before a stop string."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tgi_backends.text.tokenizer import Tokenizer
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.backend.jobs import Sequence, Token, read_tokens
from tgi_router.outputs.markers import StopFilter

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Candidate(NamedTuple):
    data: bytes  # the token's, which may be part of a character
    logprob: float


class Scored(NamedTuple):
    """A token with the likeliest tokens for its position."""

    chosen: Candidate
    top: list[Candidate]
    characters: int  # that it adds to the text


class Piece(NamedTuple):
    text: str
    scored: list[Scored]  # empty unless log-probabilities were asked for
    finish_reason: str | None  # on the last piece, as in `Sequence.finish_reason`


class PieceReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence: Sequence,
        logprobs: bool,
        shown: Mapping[int, str] | None = None,
        is_thinking: Callable[[str], bool] | None = None,
        starts_text: bool = False,
    ) -> None:
        """`shown` has texts for special tokens, by id. The others give none. `is_thinking` is for `StopFilter`.

        Output that `starts_text`, as it does after an encoder, loses the tokenizer's leading space.
        """
        self._drops_space = starts_text and tokenizer.vocabulary.encoder.adds_space
        self._shown = shown or {}
        self._tokenizer = tokenizer
        self._sequence = sequence
        stopping = sequence.request.stopping_parameters
        until = stopping.stop_until
        until = next((text for token, text in self._shown.items() if tokenizer.token_text(token) == until), until)
        self._filter = StopFilter(stopping.stop_sequences[:], until, is_thinking) if stopping.stop_sequences else None
        self._logprobs = logprobs
        self._characters = 0  # read so far

    @property
    def stop_sequence(self) -> str | None:
        return self._filter.stopped if self._filter else None

    def whole(self) -> Piece:
        """All of a finished sequence."""
        if self._shown:  # the shard's own text has no special tokens
            pieces = self.take()
            scored = [one for piece in pieces for one in piece.scored]
            return Piece("".join(piece.text for piece in pieces), scored, pieces[-1].finish_reason)
        tokens = self._trimmed(self._sequence.tokens)
        return self._last(self._score(tokens, self._sequence.top_tokens) if self._logprobs else [])

    def take(self) -> list[Piece]:
        """One for each token that has come since the last call."""
        tokens, top_tokens = self._sequence.take()
        tokens = self._trimmed(tokens)
        scores = self._score(tokens, top_tokens) if self._logprobs else []
        ends = bool(tokens and self._sequence.end)
        texts = self._texts(tokens[:-1] if ends else tokens)
        pieces = [Piece(text, scores[position : position + 1], None) for position, text in enumerate(texts)]
        return [*pieces, self._last(scores[-1:], self._shown.get(tokens[-1][0], ""))] if ends else pieces

    def take_texts(self) -> list[str] | None:
        """A quicker `take`, for pieces that are only text. If they would be more, it takes nothing and gives None."""
        if self._logprobs or self._sequence.end:
            return None
        tokens, _ = self._sequence.take()
        return self._texts(self._trimmed(tokens) if self._drops_space else tokens)

    def score_prompt(self) -> list[Scored]:
        scores = self._sequence.prompt_scores
        return self._score(read_tokens(scores.prefill_tokens), scores.prefill_top_tokens)

    def _texts(self, tokens: list[Token]) -> list[str]:
        texts = []
        for token_id, _, text, special in tokens:
            if special:
                text = self._shown.get(token_id, "")
            else:
                self._characters += len(text)
            texts.append(self._filter.push(text, False) if self._filter else text)
        return texts

    def _trimmed(self, tokens: list[Token]) -> list[Token]:
        for index, (token_id, logprob, text, special) in enumerate(tokens if self._drops_space else ()):
            if text and not special:
                self._drops_space = False
                return [*tokens[:index], (token_id, logprob, text.removeprefix(" "), False), *tokens[index + 1 :]]
        return tokens

    def _last(self, scored: list[Scored], ending: str = "") -> Piece:
        text, reason = self._sequence.result.text[self._characters :] + ending, self._sequence.finish_reason
        if self._filter:
            text = self._filter.push(text, True)
            reason = "stop_sequence" if self._filter.stopped else reason
        return Piece(text, scored, reason)

    def _score(self, tokens: list[Token], top_tokens: Iterable[pb.Tokens]) -> list[Scored]:
        count = self._sequence.request.top_n_tokens  # the shard adds any that tie with the last
        tops = (list(map(self._candidate, top.ids[:count], top.logprobs[:count])) for top in top_tokens)
        return [
            Scored(self._candidate(token_id, logprob), next(tops, []), 0 if special else len(text))
            for token_id, logprob, text, special in tokens
        ]

    def _candidate(self, token_id: int, logprob: float) -> Candidate:
        return Candidate(self._tokenizer.token_bytes(token_id), max(logprob, _LEAST_LOGPROB))
