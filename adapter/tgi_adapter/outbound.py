"""The engine's output as each protocol writes it."""

from collections.abc import Collection, Sequence
from typing import Any

from loguru import logger

from tgi_backends.engine.requests import Finish, Output, RequestError, Token
from tgi_backends.specs.vision import VisionSpec
from tgi_proto.v1 import generate_pb2 as v1
from tgi_proto.v3 import generate_pb2 as pb

_REASONS = {
    "length": pb.FINISH_REASON_LENGTH,
    "eos_token": pb.FINISH_REASON_EOS_TOKEN,
    "stop_sequence": pb.FINISH_REASON_STOP_SEQUENCE,
}


def failed_start(wire_id: int, error: Exception) -> Finish:
    """The ending of a request that the engine did not take."""
    if isinstance(error, RequestError):
        return Finish("error", str(error), 0, invalid=True)
    logger.opt(exception=error).error("Request {} could not be started", wire_id)
    return Finish("error", f"{type(error).__name__}: {error}", 0)


def write_vision(vision: VisionSpec) -> pb.Vision:
    return pb.Vision(
        model_type=vision.model_type,
        token_id=vision.token_id,
        placeholder=vision.placeholder,
        marker=vision.marker,
        rewrites=[pb.Vision.Rewrite(pattern=pattern, replacement=text) for pattern, text in vision.rewrites],
        adds_special_tokens=vision.adds_special_tokens,
    )


def write_outputs(wire_ids: list[int], outputs: Collection[Output]) -> pb.Outputs:
    """All requests share one set of arrays, since a message for each would cost far more than its token."""
    message = pb.Outputs(request_ids=wire_ids, token_counts=[len(output.tokens) for output in outputs])
    _write_tokens(message.tokens, [token for output in outputs for token in output.tokens])
    for wire_id, output in zip(wire_ids, outputs, strict=True):
        if output.prefill or output.finish or output.tokens[0].top:
            _write_details(message.details.add(request_id=wire_id), output, extended=True)
    return message


def write_generation(generation: pb.Generation, output: Output, extended: bool) -> None:
    """`extended` adds the fields that TGI's routers do not know."""
    _write_tokens(generation.tokens, output.tokens)
    _write_details(generation, output, extended)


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


def _write_details(generation: pb.Generation, output: Output, extended: bool) -> None:
    if output.tokens and output.tokens[0].top:
        for token in output.tokens:
            _write_tokens(generation.top_tokens.add(), token.top)
    if output.prompt_tokens:
        _write_tokens(generation.prefill_tokens, output.prompt_tokens)
        if extended and output.prompt_tokens[-1].top:
            for token in output.prompt_tokens:
                _write_tokens(generation.prefill_top_tokens.add(), token.top)
    if extended and output.prefill:
        first = generation.first_token
        first.queue_seconds, first.prefill_seconds, first.cached_tokens = output.prefill
    if finish := output.finish:
        if finish.reason == "error":
            generation.error.message, generation.error.invalid = finish.text, finish.invalid
        else:
            _write_finish(generation.generated_text, finish)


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
