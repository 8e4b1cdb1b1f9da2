"""The engine's output becomes a `Generation`, in the shape of each protocol."""

from collections.abc import Sequence
from typing import Any

from tgi_backends.engine.requests import Finish, Output, Prefill, Token
from tgi_proto.v1 import generate_pb2 as v1
from tgi_proto.v3 import generate_pb2 as pb

_REASONS = {
    "length": pb.FINISH_REASON_LENGTH,
    "eos_token": pb.FINISH_REASON_EOS_TOKEN,
    "stop_sequence": pb.FINISH_REASON_STOP_SEQUENCE,
}


def write_generation(generation: pb.Generation, output: Output) -> None:
    if output.tokens:
        _write_tokens(generation.tokens, output.tokens)
        if output.tokens[0].top:
            for token in output.tokens:
                _write_tokens(generation.top_tokens.add(), token.top)
    if output.prompt_tokens:
        _write_tokens(generation.prefill_tokens, output.prompt_tokens)
    if finish := output.finish:
        if finish.reason == "error":
            generation.error.message, generation.error.invalid = finish.text, finish.invalid
        else:
            _write_finish(generation.generated_text, finish)


def write_prompt_alternatives(generation: pb.Generation, prompt_tokens: Sequence[Token]) -> None:
    if prompt_tokens[-1].top:
        for token in prompt_tokens:
            _write_tokens(generation.prefill_top_tokens.add(), token.top)


def write_first_token(generation: pb.Generation, prefill: Prefill) -> None:
    first = generation.first_token
    first.queue_seconds, first.prefill_seconds, first.cached_tokens = prefill


def write_generation_v1(generation: v1.Generation, output: Output) -> None:
    (token,) = output.tokens
    generation.token_id, generation.token_logprob, generation.token_text, generation.token_is_special, top = token
    if top:
        _write_tokens(generation.top_tokens, top)
    if output.prompt_tokens:
        ids, logprobs, texts, _, _ = zip(*output.prompt_tokens, strict=True)
        generation.prefill_tokens.MergeFrom(v1.PrefillTokens(ids=ids, logprobs=logprobs, texts=texts))
    if output.finish:
        _write_finish(generation.generated_text, output.finish)


def _write_tokens(message: Any, tokens: Sequence[Token]) -> None:
    if tokens:
        ids, logprobs, texts, special, _ = zip(*tokens, strict=True)
        message.ids.extend(ids)
        message.logprobs.extend(logprobs)
        message.texts.extend(texts)
        message.is_special.extend(special)


def _write_finish(message: Any, finish: Finish) -> None:
    message.text = finish.text
    message.generated_tokens = finish.generated_tokens
    message.finish_reason = _REASONS[finish.reason]
    if finish.seed is not None:
        message.seed = finish.seed
