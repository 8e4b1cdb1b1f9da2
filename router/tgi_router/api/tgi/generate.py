"""`/generate` and `/generate_stream`."""

from typing import Any

from starlette.responses import Response

from tgi_router.api.dialects import TGI
from tgi_router.api.tgi.answers import write_details, write_events
from tgi_router.api.tgi.schemas import GenerateRequest
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.backend.jobs import Job, Sequence
from tgi_router.http.errors import ApiError
from tgi_router.inputs.images import encode_with_images, markdown_urls
from tgi_router.inputs.prompts import prompt_texts
from tgi_router.inputs.validation import (
    RequestOptions,
    build_requests,
    build_template,
    count_echoed_scores,
    require,
    sampling_fields,
)
from tgi_router.pipeline.headers import stream_headers
from tgi_router.pipeline.routes import Answer, Route, Stream, Written
from tgi_router.service import Service
from tgi_router.settings import TGI_TOP_N_TOKENS
from tgi_router.slices import serialised


def generate(service: Service, body: GenerateRequest, images: Images = NO_IMAGES, in_list: bool = False) -> Answer:
    """Generate text."""
    job, prefix = read_job(service, body, images), _prefix(service, body)

    def write() -> Written:
        best, *others = sorted(job.sequences, key=Sequence.mean_logprob, reverse=True)
        answer: dict[str, Any] = {"generated_text": prefix + best.result.text}
        if body.parameters.details or body.parameters.decoder_input_details:
            answer["details"] = write_details(best)
            if others:
                answer["details"]["best_of_sequences"] = [
                    serialised({"generated_text": prefix + one.result.text, **write_details(one)}) for one in others
                ]
        content = serialised(answer)
        return Written([content] if in_list else content, best.prompt_length, best.generated_tokens)

    return Answer(job, _characters(body), write)


def generate_stream(service: Service, body: GenerateRequest, images: Images = NO_IMAGES) -> Stream:
    """Generate text as a stream of tokens. A refusal comes as the stream's one event."""
    given = body.parameters
    require(given.best_of in (None, 1), "`best_of` != 1 is not supported when streaming tokens")
    require(not given.decoder_input_details, "`decoder_input_details` == true is not supported when streaming tokens")
    job, prefix = read_job(service, body, images), _prefix(service, body)
    return Stream(job, _characters(body), lambda: write_events(job.sequences[0], prefix, given.details))


def refuse_in_stream(service: Service, body: GenerateRequest, error: ApiError) -> Response:
    return Response(TGI.error_event(error), headers=stream_headers(service, _characters(body)))


def prompt_image_urls(body: GenerateRequest) -> list[str]:
    return markdown_urls([body.inputs])


GENERATE = Route(TGI, GenerateRequest, generate, image_urls=prompt_image_urls)
GENERATE_STREAM = Route(TGI, GenerateRequest, generate_stream, refusal=refuse_in_stream, image_urls=prompt_image_urls)


def read_job(service: Service, body: GenerateRequest, images: Images) -> Job:
    given = body.parameters
    copies = _read_best_of(service, body)
    sampling = sampling_fields(given) | {
        "prompt_logprobs": given.decoder_input_details,
        "grammar": given.grammar.read() if given.grammar else None,
    }
    options = RequestOptions(
        sampling, adapter_id=given.adapter_id, priority=given.priority, most_top_n=TGI_TOP_N_TOKENS
    )
    template = build_template(service, options)
    limit = service.model.max_input_tokens
    require(
        given.truncate is None or 0 < given.truncate <= limit,
        f"`truncate` must be strictly positive and less than {limit}. Given: {given.truncate}",
        "--max-input-tokens" if given.truncate else None,
    )
    prompt, files = encode_with_images(service, body.inputs, images, given.truncate)
    requests = build_requests(service, template, options, prompt, copies)
    count_echoed_scores(requests, copies)
    return Job(requests, [files] * copies)


def _read_best_of(service: Service, body: GenerateRequest) -> int:
    given, limit = body.parameters, service.settings.max_best_of
    if not given.best_of or given.best_of == 1:
        return 1
    require(limit > 1, "`best_of` != 1 is not allowed for this endpoint", "--max-best-of")
    require(given.best_of <= limit, f"`best_of` must be > 0 and <= {limit}. Given: {given.best_of}", "--max-best-of")
    filters = (given.temperature, given.top_k, given.top_p, given.typical_p, given.min_p)
    samples = given.do_sample or any(value is not None for value in filters)
    require(samples, "you must use sampling when `best_of` is > 1")
    require(given.seed is None, "`seed` must not be set when `best_of` > 1")
    return given.best_of


def _prefix(service: Service, body: GenerateRequest) -> str:
    """What `generated_text` starts with."""
    if not body.parameters.return_full_text:
        return ""
    return prompt_texts(service, [body.inputs], body.parameters.best_of or 1)[0]


def _characters(body: GenerateRequest) -> int:
    return len(body.inputs) if isinstance(body.inputs, str) else 0
