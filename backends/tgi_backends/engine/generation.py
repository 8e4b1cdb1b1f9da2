"""One request's output: its text, its grammar, and when it ends."""

import math
import secrets
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from tgi_backends.engine.logits_processors import processors_for
from tgi_backends.engine.requests import Finish, FinishReason, Output, Prefill, Request, Token
from tgi_backends.engine.sequence import Sequence
from tgi_backends.text.stream import TextStream
from tgi_backends.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tgi_backends.text.grammar import Matcher

Ranked = list[tuple[int, float]]  # (id, logprob), best first
# An output row's token id, logprob and top tokens. A prompt's row has the logprob of the token that really follows.
Drawn = tuple[int, float, Ranked]

NOT_FINITE = "The model's outputs are not finite. If it runs in float16, try --dtype bfloat16."


class Generation:
    def __init__(self, request: Request, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self.request = request
        self.sequence = sequence
        self.matcher: Matcher | None = None
        self.error: str | None = None  # found while its next token was being chosen
        self.history_row: int | None = None  # where the sampler holds its tokens
        self.params = params = request.sampling
        self.samples = params.samples
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.processors = processors_for(params)
        # Its next logits cannot be processed until the host has read its last token.
        self.needs_host = any(processor.needs_last_token for processor in self.processors)
        self._matched = sequence.prompt_length
        self._tokenizer = tokenizer
        self._ends = frozenset() if params.ignore_eos else tokenizer.eos_ids
        self._stream = TextStream(tokenizer, request.prompt_ids, params.stop, params.stop_until)
        for token_id in request.generated_ids:
            self._stream.push(token_id)
        self._prompt_tokens = [self._alone(request.prompt_ids[0], math.nan)] if params.prompt_logprobs else None
        self._arrived_at = perf_counter()
        self._began: tuple[float, int] | None = None  # when its first step did, and with how many cached tokens
        self._has_output = False

    def begin(self, now: float) -> None:
        self._began = self._began or (now, min(self.sequence.reused, self.sequence.prompt_length))

    def fill_mask(self, words: np.ndarray) -> None:
        """Set the bits of the tokens that the grammar allows after the output so far."""
        assert self.matcher
        for token_id in self.sequence.tokens[self._matched :]:
            self.matcher.advance(token_id)
        self._matched = len(self.sequence.tokens)
        self.matcher.fill_mask(words)

    def score(self, index: int, logprob: float, top: Ranked) -> None:
        """Record the logprob of a token of the prompt. After pre-emption, some come a second time."""
        if self._prompt_tokens and len(self._prompt_tokens) == index < self.sequence.prompt_length:
            self._prompt_tokens.append(self._alone(self.sequence.tokens[index], logprob, top))

    def accept(self, drawn: Drawn, output: Output) -> None:
        token_id, logprob, top = drawn
        if self.error or math.isnan(logprob):
            output.finish = self.fail(self.error or NOT_FINITE, invalid=bool(self.error))
            return
        tokens, stream = self.sequence.tokens, self._stream
        tokens.append(token_id)
        reason: FinishReason | None = None
        if len(tokens) >= self.sequence.longest:
            reason = "length"
        elif token_id in self._ends:
            reason = "eos_token"
        text = stream.push(token_id, reason is not None)
        if stream.stopped and not reason:
            reason = "stop_sequence"
        special = token_id in self._tokenizer.special_ids
        fields = (token_id, logprob, text, special, self._top_tokens(top) if top else ())
        output.tokens.append(tuple.__new__(Token, fields))  # twice as fast as calling `Token`
        if not self._has_output:
            self._has_output = True
            output.prompt_tokens, self._prompt_tokens = self._prompt_tokens, None
            began_at, cached_tokens = self._began or (self._arrived_at, 0)
            output.prefill = Prefill(max(began_at - self._arrived_at, 0), perf_counter() - began_at, cached_tokens)
        if reason:
            seed = self.seed if self.samples else None
            output.finish = Finish(reason, self._stream.text, len(tokens) - self.sequence.prompt_length, seed)

    def forget_device_state(self) -> None:
        """After a failed step, which may have been the one to score its prompt or to store its history."""
        self.sequence.scores_prompt = self._prompt_tokens is not None
        self.history_row = None

    def fail(self, message: str, invalid: bool = False) -> Finish:
        return Finish("error", message, len(self.sequence.tokens) - self.sequence.prompt_length, invalid=invalid)

    def _alone(self, token_id: int, logprob: float, top: Ranked | None = None) -> Token:
        text, special = self._tokenizer.token_text(token_id), token_id in self._tokenizer.special_ids
        return Token(token_id, logprob, text, special, self._top_tokens(top) if top else ())

    def _top_tokens(self, ranked: Ranked) -> tuple[Token, ...]:
        """The best `top_n_tokens` with those that tie, less any that a filter removed."""
        lowest = ranked[: self.params.top_n_tokens][-1][1]
        return tuple(self._alone(token_id, logprob) for token_id, logprob in ranked if lowest <= logprob > -math.inf)
