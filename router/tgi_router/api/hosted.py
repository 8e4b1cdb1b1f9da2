"""The routes of hosting platforms, which take several kinds of request at one address."""

from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.embeddings import embed
from tgi_router.api.openai.chat import chat_completions, read_chat
from tgi_router.api.openai.completions import completions
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.api.tgi.generate import answer_stream, answer_whole, read_requests
from tgi_router.api.tgi.schemas import CompatGenerateRequest, GenerateParameters, GenerateRequest
from tgi_router.http.bodies import Body
from tgi_router.http.errors import NoInstances
from tgi_router.pipeline.context import RequestContext, json_response
from tgi_router.service import Service


class VertexInstance(Body):
    inputs: str
    parameters: GenerateParameters | None = None


class VertexRequest(Body):
    instances: Annotated[list[VertexInstance | ChatRequest], Field(fail_fast=True)]


class VertexResponse(TypedDict):
    predictions: list[str]


async def root(context: RequestContext, value: Any) -> Response:
    """Generate text, as a list of one answer or as a stream. An embedding model answers as on `/embed`."""
    if context.service.model.embeds and isinstance(value, dict) and not {"parameters", "stream"} & value.keys():
        return await embed(context, value)
    body = await context.read(CompatGenerateRequest, value)
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = True
    return await (answer_stream(context, body) if body.stream else answer_whole(context, body, in_list=True))


async def invocations(context: RequestContext, value: Any) -> Response:
    """SageMaker's route: takes the body of `/`, `/v1/chat/completions` or `/v1/completions`, and answers likewise."""
    if isinstance(value, dict) and "inputs" not in value and ("messages" in value or "prompt" in value):
        context.speaks_openai = True
        return await (chat_completions if "messages" in value else completions)(context, value)
    return await root(context, value)


async def vertex(context: RequestContext, value: Any) -> Response:
    """Vertex AI's route: one text for each prompt or chat."""
    instances = (await context.read(VertexRequest, value)).instances
    context.reserve(len(instances))
    if not instances:
        raise NoInstances
    requests = await context.prepare(lambda: [_read_instance(context.service, instance) for instance in instances])
    sequences = await context.start(requests, streams=False).finished()
    return json_response(VertexResponse(predictions=[sequence.result.text for sequence in sequences]))


def _read_instance(service: Service, instance: VertexInstance | ChatRequest) -> pb.Request:
    if isinstance(instance, ChatRequest):
        return read_chat(service, instance, choices=1).requests[0]
    given = instance.parameters or GenerateParameters()
    parameters = GenerateParameters(
        do_sample=True, max_new_tokens=given.max_new_tokens, seed=given.seed, priority=given.priority
    )
    return read_requests(service, GenerateRequest(inputs=instance.inputs, parameters=parameters))[0]
