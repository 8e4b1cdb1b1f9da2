"""One request's output: its text, its grammar, and when it ends."""

import math
import secrets
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING

from tgi_backends.engine.constraint import Constraint
from tgi_backends.engine.logits_processors import processors_for
from tgi_backends.engine.requests import Finish, FinishReason, Output, Prefill, Request, Token
from tgi_backends.engine.sequence import Sequence
from tgi_backends.specs.vision import ImageFile
from tgi_backends.text.stream import TextStream
from tgi_backends.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tgi_backends.text.grammar import Matcher

TopTokens = list[tuple[int, float]]  # (id, logprob), best first
# A token's id, logprob and top tokens. Inside a prompt, the logprob is that of the prompt's own next token.
SampledToken = tuple[int, float, TopTokens]

NOT_FINITE = "The model's outputs are not finite. If it runs in float16, try --dtype bfloat16."


class Generation:
    def __init__(self, request: Request, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self.request = request
        self.sequence = sequence
        self.image_files: list[ImageFile] = []  # while they wait to be encoded
        self.matcher: Matcher | None = None
        self.error: str | None = None  # set by its grammar, and reported in place of its next token
        self.history_row: int | None = None  # where on the device `Penalties` keeps its tokens
        self.params = params = request.sampling
        self.samples = params.samples
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.processors = processors_for(params)
        # Its next logits cannot be processed until the host has read its last token.
        self.needs_host = any(processor.needs_last_token for processor in self.processors)
        self.tokenizer = tokenizer
        self._eos_ids = frozenset((*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.eos_ids)))
        self._prompt = sequence.tokens[sequence.memory : sequence.prompt_length]  # as the decoder reads it
        self._stream = TextStream(tokenizer, self._prompt, params.stop, params.stop_until)
        for token_id in request.generated_ids:
            self._stream.push(token_id)
        self._prompt_tokens = [self._describe_token(self._prompt[0], math.nan)] if params.prompt_logprobs else None
        self.arrived_at = perf_counter()
        self._began: tuple[float, int] | None = None  # when its first step began, and its prefix cache hits
        self._has_output = False

    def begin(self, now: float) -> None:
        """Called whenever it is admitted. Only the first time counts, not those after pre-emption."""
        unseen = max(self.sequence.prompt_length - len(self.request.prompt_ids), 0)  # by the request's sender
        cached = min(self.sequence.cached_tokens, self.sequence.prompt_length)
        self._began = self._began or (now, max(cached - unseen, 0))

    @cached_property
    def constraint(self) -> Constraint | None:
        """Only to be read once its grammar has compiled."""
        return Constraint(self.matcher, self.sequence.prompt_length) if self.matcher else None

    def add_prompt_logprob(self, index: int, logprob: float, top: TopTokens) -> None:
        """Record the logprob of a token of the prompt. After pre-emption, some come a second time."""
        index -= self.sequence.memory
        self._list_unscored(index)
        if self._prompt_tokens and len(self._prompt_tokens) == index < len(self._prompt):
            self._prompt_tokens.append(self._describe_token(self._prompt[index], logprob, top))

    def _list_unscored(self, stop: int) -> None:
        """Tokens that follow one which sees ahead, as inside an image, have no logprob."""
        if listed := self._prompt_tokens:
            listed += [self._describe_token(token_id, math.nan) for token_id in self._prompt[len(listed) : stop]]

    def accept(self, sampled: SampledToken, output: Output) -> None:
        """Append a sampled token to the sequence and to `output`, and finish the request if it ends there."""
        token_id, logprob, top = sampled
        if self.error or math.isnan(logprob):
            output.finish = self.fail(self.error or NOT_FINITE, invalid=bool(self.error))
            return
        tokens, stream = self.sequence.tokens, self._stream
        tokens.append(token_id)
        reason: FinishReason | None = None
        if len(tokens) >= self.sequence.max_length:
            reason = "length"
        elif token_id in self._eos_ids:
            reason = "eos_token"
        special = token_id in self.tokenizer.special_ids
        if reason and not special and token_id in self.params.stop_token_ids:
            text = stream.flush()
        else:
            text = stream.push(token_id, reason is not None)
        if stream.stopped and not reason:
            reason = "stop_sequence"
        fields = (token_id, logprob, text, special, self._top_tokens(top) if top else ())
        output.tokens.append(tuple.__new__(Token, fields))  # twice as fast as calling `Token`
        if not self._has_output:
            self._has_output = True
            self._list_unscored(len(self._prompt))
            output.prompt_tokens, self._prompt_tokens = self._prompt_tokens, None
            began_at, cached_tokens = self._began or (self.arrived_at, 0)
            output.prefill = Prefill(max(began_at - self.arrived_at, 0), perf_counter() - began_at, cached_tokens)
        if reason:
            seed = self.seed if self.samples else None
            output.finish = Finish(reason, self._whole_text(), len(tokens) - self.sequence.prompt_length, seed)

    def _whole_text(self) -> str:
        """After an encoder it continues no text, and so loses the tokenizer's leading space. Its token keeps that."""
        layout, text = self.sequence.layout, self._stream.text
        drops_space = layout and layout.is_encoded and self.tokenizer.vocabulary.encoder.adds_space
        return text.removeprefix(" ") if drops_space else text

    def forget_device_state(self) -> None:
        """After a failed step, which may have been the one to compute its prompt's logprobs or to store its tokens."""
        self.sequence.scores_prompt = self._prompt_tokens is not None
        self.history_row = None

    def fail(self, message: str, invalid: bool = False) -> Finish:
        return Finish("error", message, len(self.sequence.tokens) - self.sequence.prompt_length, invalid=invalid)

    def _describe_token(self, token_id: int, logprob: float, top: TopTokens | None = None) -> Token:
        text, special = self.tokenizer.token_text(token_id), token_id in self.tokenizer.special_ids
        return Token(token_id, logprob, text, special, self._top_tokens(top) if top else ())

    def _top_tokens(self, top: TopTokens) -> tuple[Token, ...]:
        """The best `top_n_tokens` and any that tie with the last of them, without those that a filter removed."""
        lowest = top[: self.params.top_n_tokens][-1][1]
        return tuple(
            self._describe_token(token_id, logprob) for token_id, logprob in top if lowest <= logprob > -math.inf
        )
