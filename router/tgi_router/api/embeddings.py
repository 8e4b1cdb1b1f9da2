"""`/embed`, as in Text Embeddings Inference, and `/v1/embeddings`."""

import asyncio
import base64
from functools import partial
from itertools import starmap
from typing import Annotated, Any, Literal

import grpc
import numpy as np
import orjson
from pydantic import Field
from starlette.responses import Response

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.bodies import IN_SLICES, Body, Count, TokenIds
from tgi_router.http.errors import GenerationFailed, InvalidInput
from tgi_router.inputs.prompts import encode_beginning, encode_prompt, too_long
from tgi_router.inputs.validation import require
from tgi_router.pipeline.context import RequestContext, json_response
from tgi_router.service import Service
from tgi_router.settings import MAX_EMBEDDING_INPUTS
from tgi_router.slices import serialised

Inputs = str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True), IN_SLICES]

# A call cannot be withdrawn, so this bounds the work that a departed client leaves, and lets others take turns.
_INPUTS_PER_CALL = 64
_VALUES_PER_TOKEN = 128  # take about as long to write as one scored token


class EmbedRequest(Body):
    inputs: Inputs
    normalize: bool | None = True
    truncate: bool | None = False
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = "Right"
    dimensions: Count | None = None
    prompt_name: str | None = Field(default=None, description="Refused: put the prompt in `inputs`")


class EmbeddingsRequest(Body):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: Count | None = None


async def embed(context: RequestContext, value: Any) -> Response:
    """One vector for each input."""
    body = await context.read(EmbedRequest, value)
    vectors, tokens = await _embed(context, body)
    rows = await context.service.write(vectors.size // _VALUES_PER_TOKEN, lambda: list(map(serialised, vectors)))
    return _response(context, rows, tokens)


async def openai_embeddings(context: RequestContext, value: Any) -> Response:
    """One unit vector for each input."""
    body = await context.read(EmbeddingsRequest, value)
    vectors, tokens = await _embed(context, EmbedRequest.model_construct(inputs=body.input, dimensions=body.dimensions))
    packed = body.encoding_format == "base64"

    def write(index: int, row: np.ndarray) -> orjson.Fragment:
        embedding = base64.b64encode(row.tobytes()).decode() if packed else row
        return serialised({"object": "embedding", "index": index, "embedding": embedding})

    data = await context.service.write(
        vectors.size // _VALUES_PER_TOKEN, lambda: list(starmap(write, enumerate(vectors)))
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    model = context.service.settings.model_id
    return _response(context, {"object": "list", "data": data, "model": model, "usage": usage}, tokens)


def _response(context: RequestContext, content: Any, tokens: int) -> Response:
    context.log_fields["prompt_tokens"] = tokens
    headers = {"x-compute-type": context.service.compute_type, "x-prompt-tokens": str(tokens)}
    return json_response(content, headers=headers)


async def _embed(context: RequestContext, body: EmbedRequest) -> tuple[np.ndarray, int]:
    """Returns the vectors and the number of tokens read."""
    service = context.service
    context.reserve(1)
    require(service.model.embeds, f"{service.settings.model_id} generates text, and is not an embedding model")
    require(body.prompt_name is None, "`prompt_name` is not supported: put the prompt in `inputs`")
    require(body.dimensions != 0, "`dimensions` must be strictly positive")
    inputs = await context.prepare(lambda: _encode_inputs(service, body))
    rows = []
    for start in range(0, len(inputs), _INPUTS_PER_CALL):
        request = pb.EmbedRequest(inputs=inputs[start : start + _INPUTS_PER_CALL])
        try:
            response = await _call_shard(service, request)
        except grpc.aio.AioRpcError as error:
            kind = InvalidInput if error.code() == grpc.StatusCode.INVALID_ARGUMENT else GenerationFailed
            raise kind(error.details() or error.code().name) from None
        rows += [np.array(embedding.values, "<f4") for embedding in response.embeddings]
        width = len(rows[0])
        require((body.dimensions or 0) <= width, f"`dimensions` must be <= {width}. Given: {body.dimensions}")
    vectors = np.stack([row[: body.dimensions] for row in rows])
    if body.normalize is not False:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors, sum(len(tokens.ids) for tokens in inputs)


async def _call_shard(service: Service, request: pb.EmbedRequest) -> pb.EmbedResponse:
    """The shard finishes a call on one of its threads even if the client leaves, so the call keeps its place."""

    def release(call: asyncio.Task[pb.EmbedResponse]) -> None:
        service.embedding_places.release()
        if not call.cancelled():
            call.exception()  # nobody may be left to read it

    await service.embedding_places.acquire()
    call = asyncio.create_task(service.outages.repeat(partial(service.stub.Embed, request)))
    call.add_done_callback(release)
    return await asyncio.shield(call)


def _encode_inputs(service: Service, body: EmbedRequest) -> list[pb.TokenIds]:
    require(body.inputs, "`inputs` cannot be empty")
    inputs: list[Any] = (
        [body.inputs] if isinstance(body.inputs, str) or isinstance(body.inputs[0], int) else body.inputs
    )
    require(
        len(inputs) <= MAX_EMBEDDING_INPUTS, f"a request has up to {MAX_EMBEDDING_INPUTS} inputs. Given: {len(inputs)}"
    )
    return [pb.TokenIds(ids=_encode(service, body, one)) for one in inputs]


def _encode(service: Service, body: EmbedRequest, one: str | list[int]) -> list[int]:
    limit = service.model.max_input_tokens
    if not body.truncate or not one:
        ids = encode_prompt(service, one)
    elif body.truncation_direction in ("Left", "left"):
        ids = encode_prompt(service, one, limit)
    elif isinstance(one, str):
        ids = encode_beginning(service.tokenizer, one, limit)
    else:
        ids = encode_prompt(service, one[:limit])
    if len(ids) > limit:
        raise too_long(limit, len(ids))
    return ids
