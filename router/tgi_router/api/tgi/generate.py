"""`/generate` and `/generate_stream`."""

from typing import Any

import orjson
from starlette.responses import Response

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.tgi.answers import TokenEvents, write_details
from tgi_router.api.tgi.schemas import GenerateRequest
from tgi_router.backend.jobs import Sequence
from tgi_router.http.errors import ApiError
from tgi_router.inputs.prompts import encode_prompt, prompt_texts
from tgi_router.inputs.validation import (
    Options,
    build_requests,
    build_template,
    count_echoed_scores,
    require,
    sampling_fields,
)
from tgi_router.pipeline.context import RequestContext
from tgi_router.pipeline.events import STREAM_HEADERS, EventStream, event
from tgi_router.service import Service
from tgi_router.slices import serialised


async def generate(context: RequestContext, value: Any) -> Response:
    """Generate text."""
    return await answer_whole(context, await context.read(GenerateRequest, value))


async def generate_stream(context: RequestContext, value: Any) -> Response:
    """Generate text as a stream of tokens. A refusal comes as the stream's one event."""
    return await answer_stream(context, await context.read(GenerateRequest, value))


async def answer_whole(context: RequestContext, body: GenerateRequest, in_list: bool = False) -> Response:
    context.reserve(1)
    requests, prefix = await context.prepare(lambda: (read_requests(context.service, body), _prefix(context, body)))
    sequences = await context.start(requests, streams=False).finished()
    best, answer = await context.write(lambda: _write_whole(body, prefix, sequences))
    content = [answer] if in_list else answer
    return context.timed_response(content, _characters(body), best.prompt_length, best.result.generated_tokens)


def _write_whole(body: GenerateRequest, prefix: str, sequences: list[Sequence]) -> tuple[Sequence, orjson.Fragment]:
    """Returns the best sequence, and the answer."""
    best, *others = sorted(sequences, key=Sequence.mean_logprob, reverse=True) if len(sequences) > 1 else sequences
    answer: dict[str, Any] = {"generated_text": prefix + best.result.text}
    if body.parameters.details or body.parameters.decoder_input_details:
        answer["details"] = write_details(best)
        if others:
            answer["details"]["best_of_sequences"] = [
                serialised({"generated_text": prefix + other.result.text, **write_details(other)}) for other in others
            ]
    return best, serialised(answer)


async def answer_stream(context: RequestContext, body: GenerateRequest) -> Response:
    parameters, service = body.parameters, context.service
    try:
        context.reserve(1)
        require(parameters.best_of in (None, 1), "`best_of` != 1 is not supported when streaming tokens")
        require(
            not parameters.decoder_input_details,
            "`decoder_input_details` == true is not supported when streaming tokens",
        )
        requests, prefix = await context.prepare(lambda: (read_requests(service, body), _prefix(context, body)))
    except ApiError as error:
        headers = STREAM_HEADERS | context.compute_headers(_characters(body))
        return Response(event(context.fail(error)), headers=headers)
    job = context.start(requests, streams=True)
    return EventStream(context, job, _characters(body), TokenEvents(job.sequences[0], prefix, parameters.details).write)


def read_requests(service: Service, body: GenerateRequest) -> list[pb.Request]:
    given = body.parameters
    copies = _read_best_of(service, body)
    sampling = sampling_fields(given) | {
        "prompt_logprobs": given.decoder_input_details,
        "grammar": given.grammar.read() if given.grammar else None,
    }
    options = Options(sampling, adapter_id=given.adapter_id, priority=given.priority)
    template = build_template(service, options)
    limit = service.model.max_input_tokens
    require(
        given.truncate is None or 0 < given.truncate <= limit,
        f"`truncate` must be strictly positive and less than {limit}. Given: {given.truncate}",
    )
    requests = build_requests(service, template, options, encode_prompt(service, body.inputs, given.truncate), copies)
    count_echoed_scores(requests, copies)
    return requests


def _read_best_of(service: Service, body: GenerateRequest) -> int:
    given, limit = body.parameters, service.settings.max_best_of
    if not given.best_of or given.best_of == 1:
        return 1
    require(limit > 1, "`best_of` != 1 is not allowed for this endpoint")
    require(given.best_of <= limit, f"`best_of` must be > 0 and <= {limit}. Given: {given.best_of}")
    filters = (given.temperature, given.top_k, given.top_p, given.typical_p, given.min_p)
    samples = given.do_sample or any(value is not None for value in filters)
    require(samples, "you must use sampling when `best_of` is > 1")
    require(given.seed is None, "`seed` must not be set when `best_of` > 1")
    return given.best_of


def _prefix(context: RequestContext, body: GenerateRequest) -> str:
    if not body.parameters.return_full_text:
        return ""
    return prompt_texts(context.service, [body.inputs], body.parameters.best_of or 1)[0]


def _characters(body: GenerateRequest) -> int:
    return len(body.inputs) if isinstance(body.inputs, str) else 0
