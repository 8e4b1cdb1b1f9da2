"""The routes that describe the server. None needs the key."""

import contextlib
from typing import Literal

import grpc
from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.api.tgi.schemas import ErrorResponse
from tgi_router.backend.shard import is_loss
from tgi_router.pipeline.context import json_response
from tgi_router.service import Service

_SHARD_SECONDS = 5


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: str | None
    kernels: str
    kernel_fallbacks: dict[str, str]


class ModelInfo(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelInfo]


def status_routes(service: Service) -> APIRouter:
    routes, settings = APIRouter(), service.settings
    served = {
        name: ModelInfo(id=name, object="model", created=0, owned_by=settings.model_id)
        for name in (settings.model_id, *service.model.adapter_ids)
    }

    async def health() -> Response:
        """200 while the model can serve."""
        if not service.outages.ongoing:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await service.stub.Health(pb.HealthRequest(), timeout=_SHARD_SECONDS)
                return Response()
        return json_response(ErrorResponse(error="unhealthy", error_type="healthcheck"), 503)

    for path in ("/health", "/ping", "/"):
        routes.get(path, response_class=Response, responses={503: {"model": ErrorResponse}})(health)
        routes.head(path, include_in_schema=False)(health)

    @routes.get("/info")
    async def info() -> Info:
        """The model, the limits in force and the kernels in use."""
        return Info(
            model_id=settings.model_id,
            model_sha=settings.model_sha,
            model_pipeline_tag="feature-extraction" if service.model.embeds else "text-generation",
            max_concurrent_requests=settings.max_concurrent_requests,
            max_best_of=settings.max_best_of,
            max_stop_sequences=settings.max_stop_sequences,
            max_input_tokens=service.model.max_input_tokens,
            max_total_tokens=service.model.max_total_tokens,
            validation_workers=settings.validation_workers,
            max_client_batch_size=settings.max_client_batch_size,
            router="text-generation-router",
            version=service.version,
            sha=None,
            docker_label=settings.docker_label,
            kernels=service.model.kernels.name,
            kernel_fallbacks=service.model.kernels.fallbacks,
        )

    @routes.get("/v1/models")
    async def models() -> ModelList:
        """The model, then its adapters."""
        return ModelList(object="list", data=list(served.values()))

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> ModelInfo:
        """An adapter, or else the model, which answers to any other name."""
        return served.get(name, served[settings.model_id])

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        try:
            service.metrics.count_stats(await service.stub.Stats(pb.StatsRequest(), timeout=_SHARD_SECONDS))
        except grpc.aio.AioRpcError as error:
            if is_loss(error):  # a shard that is only slow keeps its last figures
                service.metrics.empty_shard()
        text = service.metrics.render(service.batcher.waiting, service.batcher.reserved_tokens)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return routes
