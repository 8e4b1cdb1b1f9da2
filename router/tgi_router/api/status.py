"""The routes that describe the server. None needs the API key."""

from typing import Literal

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from tgi_router.api.dialects import ErrorResponse
from tgi_router.http.responses import json_response
from tgi_router.service import Service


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
    lora_adapters: list[str]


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

    def describe(name: str) -> ModelInfo:
        return ModelInfo(id=name, object="model", created=0, owned_by=settings.model_id)

    async def health() -> Response:
        """200 while the model can serve."""
        if await service.is_healthy():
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
            kernels=service.model.kernels,
            kernel_fallbacks=service.model.kernel_fallbacks,
            lora_adapters=service.adapters.names,
        )

    @routes.get("/v1/models")
    async def models() -> ModelList:
        """The model, then its adapters."""
        return ModelList(
            object="list", data=list(map(describe, dict.fromkeys([settings.model_id, *service.adapters.names])))
        )

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> ModelInfo:
        """An adapter, or else the model, which answers to any other name."""
        return describe(name if name in service.adapters.names else settings.model_id)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(await service.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    return routes
