"""The routes of hosting platforms, which take several kinds of request at one path."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.dialects import TGI
from tgi_router.api.embeddings import EMBED
from tgi_router.api.openai.chat import CHAT_COMPLETIONS, read_chat
from tgi_router.api.openai.completions import COMPLETIONS
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.api.tgi.generate import generate, generate_stream, read_requests, refuse_in_stream
from tgi_router.api.tgi.schemas import CompatGenerateRequest, GenerateParameters, GenerateRequest
from tgi_router.backend.jobs import Job
from tgi_router.http.bodies import Body
from tgi_router.http.errors import NoInstances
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
    return Route(TGI, CompatGenerateRequest, _generate, refusal=refuse_in_stream if fields.get("stream") else None)


def invocations(service: Service, value: Any) -> Route:
    """SageMaker's route: takes the body of `/`, `/v1/chat/completions` or `/v1/completions`, and answers likewise."""
    if isinstance(value, dict) and "inputs" not in value and ("messages" in value or "prompt" in value):
        return CHAT_COMPLETIONS if "messages" in value else COMPLETIONS
    return root(service, value)


def vertex(service: Service, body: VertexRequest) -> Answer:
    """Vertex AI's route: one text for each prompt or chat."""
    if not body.instances:
        raise NoInstances
    service.check_sequence_count(len(body.instances))
    job = Job([_read_instance(service, instance) for instance in body.instances])

    def write() -> Written:
        content = VertexResponse(predictions=[sequence.result.text for sequence in job.sequences])
        return Written(content, sum(sequence.prompt_length for sequence in job.sequences), job.generated_tokens)

    return Answer(job, sum(len(one.inputs) for one in body.instances if isinstance(one, VertexInstance)), write)


ROOT = Switch(TGI, root)
INVOCATIONS = Switch(TGI, invocations)
VERTEX = Route(TGI, VertexRequest, vertex)


def _generate(service: Service, body: CompatGenerateRequest) -> Answer | Stream:
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    return generate_stream(service, body) if body.stream else generate(service, body, in_list=True)


def _read_instance(service: Service, instance: VertexInstance | ChatRequest) -> pb.Request:
    if isinstance(instance, ChatRequest):
        return read_chat(service, instance, choices=1).job.sequences[0].request
    given = instance.parameters or GenerateParameters()
    parameters = GenerateParameters(  # TGI's route ignores the others too
        do_sample=True, max_new_tokens=given.max_new_tokens, seed=given.seed, priority=given.priority
    )
    return read_requests(service, GenerateRequest(inputs=instance.inputs, parameters=parameters))[0]
