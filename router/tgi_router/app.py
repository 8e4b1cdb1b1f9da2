"""The table of routes, and the OpenAPI document made from it."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import FastAPI
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from tgi_router.api import embeddings, hosted
from tgi_router.api.openai import answers
from tgi_router.api.openai.chat import chat_completions
from tgi_router.api.openai.completions import completions
from tgi_router.api.openai.requests import ChatRequest, CompletionRequest
from tgi_router.api.status import status_routes
from tgi_router.api.tgi import generate, tokenize
from tgi_router.api.tgi import schemas as native
from tgi_router.http.bodies import BodyBudget
from tgi_router.pipeline.context import Handler, RequestContext
from tgi_router.service import Service
from tgi_router.telemetry.request_log import ID_HEADER, RequestLog


class _Route(NamedTuple):
    path: str
    handler: Handler
    body: Any
    answer: Any
    event: Any = None


_ROUTES = (
    _Route(
        "/",
        hosted.root,
        native.CompatGenerateRequest,
        list[native.GenerateResponse] | list[list[float]],
        native.StreamResponse,
    ),
    _Route("/generate", generate.generate, native.GenerateRequest, native.GenerateResponse),
    _Route("/generate_stream", generate.generate_stream, native.GenerateRequest, None, native.StreamResponse),
    _Route("/tokenize", tokenize.tokenize, native.TokenizeRequest, list[native.SimpleToken]),
    _Route("/chat_tokenize", tokenize.chat_tokenize, ChatRequest, native.ChatTokenizeResponse),
    _Route("/embed", embeddings.embed, embeddings.EmbedRequest, list[list[float]]),
    _Route("/v1/chat/completions", chat_completions, ChatRequest, answers.ChatCompletion, answers.ChatCompletionChunk),
    _Route("/v1/completions", completions, CompletionRequest, answers.Completion, answers.Completion),
    _Route("/v1/embeddings", embeddings.openai_embeddings, embeddings.EmbeddingsRequest, answers.Embeddings),
    _Route(
        "/invocations",
        hosted.invocations,
        native.CompatGenerateRequest | ChatRequest | CompletionRequest,
        list[native.GenerateResponse] | answers.ChatCompletion | answers.Completion | list[list[float]],
        native.StreamResponse | answers.ChatCompletionChunk | answers.Completion,
    ),
    _Route("/vertex", hosted.vertex, hosted.VertexRequest, hosted.VertexResponse),
)
_FAILURES = {
    "400": "The body is not JSON",
    "401": "The key is missing or wrong",
    "413": "The body is too large",
    "415": "The content type is not JSON",
    "422": "The request is invalid",
    "424": "Generation failed",
    "429": "The model is overloaded",
}


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Outermost, so that the framework's own answers get an id too."""
        return RequestLog(super().build_middleware_stack())

    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, so the framework cannot see their types."""
        if self.openapi_schema:
            return self.openapi_schema
        document = super().openapi()
        components = document.setdefault("components", {}).setdefault("schemas", {})

        def describe(kind: Any) -> dict[str, Any]:
            schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
            components.update(schema.pop("$defs", {}))
            return {"schema": schema}

        for route in _ROUTES:
            operation = document["paths"][route.path]["post"]
            operation["requestBody"] = {"required": True, "content": {"application/json": describe(route.body)}}
            kinds = {"application/json": route.answer, "text/event-stream": route.event}
            operation["responses"]["200"]["content"] = {media: describe(kind) for media, kind in kinds.items() if kind}
            if route.path.startswith("/v1/"):
                errors = {"application/json": describe(answers.OpenAIErrorResponse)}
            else:
                either = native.ErrorResponse | answers.OpenAIErrorResponse
                kind = either if route.handler is hosted.invocations else native.ErrorResponse
                errors = {"application/json": describe(kind), "text/plain": describe(str)}
            for status, meaning in _FAILURES.items():
                operation["responses"][status] = {"description": meaning, "content": errors}
        return document


def create_app(service: Service) -> FastAPI:
    app = _App(title="Lightshard", version=service.version, openapi_url="/api-doc/openapi.json", redoc_url=None)
    bodies = BodyBudget(service.settings.max_concurrent_requests * service.settings.payload_limit)
    for route in _ROUTES:
        handler = route.handler
        app.post(route.path, name=handler.__name__, description=handler.__doc__)(_endpoint(service, handler, bodies))
    app.include_router(status_routes(service))
    app.add_exception_handler(HTTPException, _status_alone)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=service.settings.cors_allow_origin or ["*"],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[ID_HEADER],
    )
    return app


async def _status_alone(request: Request, error: Exception) -> Response:
    """An unknown path or method gets no body, as in TGI."""
    assert isinstance(error, HTTPException)
    return Response(status_code=error.status_code, headers=error.headers)


def _endpoint(service: Service, handler: Handler, bodies: BodyBudget) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return RequestContext(service, handler, bodies)

    return endpoint
