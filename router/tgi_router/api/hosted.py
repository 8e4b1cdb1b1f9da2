"""The routes of hosting platforms, which take several kinds of request at one path."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from tgi_router.api.dialects import TGI
from tgi_router.api.embeddings import EMBED
from tgi_router.api.openai.chat import CHAT_COMPLETIONS, chat_image_urls, read_chat
from tgi_router.api.openai.completions import COMPLETIONS
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.api.tgi.generate import generate, generate_stream, prompt_image_urls, read_job, refuse_in_stream
from tgi_router.api.tgi.schemas import CompatGenerateRequest, GenerateParameters, GenerateRequest
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.backend.jobs import Job
from tgi_router.http.bodies import Body
from tgi_router.http.errors import NoInstances
from tgi_router.inputs.images import markdown_urls
from tgi_router.pipeline.routes import Answer, Route, Stream, Switch, Written
from tgi_router.service import Service


class VertexInstance(Body):
    inputs: str
    parameters: GenerateParameters | None = None


class VertexRequest(Body):
    instances: Annotated[list[VertexInstance | ChatRequest], Field(fail_fast=True)]


class VertexResponse(TypedDict):
    predictions: list[str]


def root(service: Service, value: Any) -> Route:
    """Generate text, as a list of one answer or as a stream. An embedding model answers as on `/embed`."""
    fields = value if isinstance(value, dict) else {}
    if service.model.embeds and not {"parameters", "stream"} & fields.keys():
        return EMBED
    refusal = refuse_in_stream if fields.get("stream") else None
    return Route(TGI, CompatGenerateRequest, _generate, refusal=refusal, image_urls=prompt_image_urls)


def invocations(service: Service, value: Any) -> Route:
    """SageMaker's route: takes the body of `/`, `/v1/chat/completions` or `/v1/completions`, and answers likewise."""
    if isinstance(value, dict) and "inputs" not in value and ("messages" in value or "prompt" in value):
        return CHAT_COMPLETIONS if "messages" in value else COMPLETIONS
    return root(service, value)


def vertex(service: Service, body: VertexRequest, images: Images = NO_IMAGES) -> Answer:
    """Vertex AI's route: one text for each prompt or chat."""
    if not body.instances:
        raise NoInstances
    service.check_sequence_count(len(body.instances))
    sequences = [_read_instance(service, instance, images).sequences[0] for instance in body.instances]
    job = Job([one.request for one in sequences], [one.images for one in sequences])

    def write() -> Written:
        content = VertexResponse(predictions=[sequence.result.text for sequence in job.sequences])
        return Written(content, sum(sequence.prompt_length for sequence in job.sequences), job.generated_tokens)

    return Answer(job, sum(len(one.inputs) for one in body.instances if isinstance(one, VertexInstance)), write)


def _vertex_image_urls(body: VertexRequest) -> list[str]:
    each = (
        chat_image_urls(one) if isinstance(one, ChatRequest) else markdown_urls([one.inputs]) for one in body.instances
    )
    return [url for urls in each for url in urls]


ROOT = Switch(TGI, root)
INVOCATIONS = Switch(TGI, invocations)
VERTEX = Route(TGI, VertexRequest, vertex, image_urls=_vertex_image_urls)


def _generate(service: Service, body: CompatGenerateRequest, images: Images = NO_IMAGES) -> Answer | Stream:
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    return generate_stream(service, body, images) if body.stream else generate(service, body, images, in_list=True)


def _read_instance(service: Service, instance: VertexInstance | ChatRequest, images: Images) -> Job:
    if isinstance(instance, ChatRequest):
        return read_chat(service, instance, images, choices=1).job
    given = instance.parameters or GenerateParameters()
    parameters = GenerateParameters(  # TGI's route ignores the others too
        do_sample=True, max_new_tokens=given.max_new_tokens, seed=given.seed, priority=given.priority
    )
    return read_job(service, GenerateRequest(inputs=instance.inputs, parameters=parameters), images)
