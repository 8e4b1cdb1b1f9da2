"""The table of routes, and the OpenAPI document made from it."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import FastAPI
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from tgi_router.api import hosted
from tgi_router.api.adapters import LOAD_ADAPTER, UNLOAD_ADAPTER
from tgi_router.api.anthropic import errors as anthropic_errors
from tgi_router.api.anthropic.answers import AnthropicMessage, MessageEvent, TokenCount
from tgi_router.api.anthropic.routes import COUNT_TOKENS, MESSAGES
from tgi_router.api.dialects import OPENAI, ErrorResponse, OpenAIErrorResponse
from tgi_router.api.embeddings import EMBED, EMBEDDINGS
from tgi_router.api.openai import answers
from tgi_router.api.openai.chat import CHAT_COMPLETIONS
from tgi_router.api.openai.completions import COMPLETIONS
from tgi_router.api.openai.requests import ChatRequest, CompletionRequest
from tgi_router.api.responses import errors as responses_errors
from tgi_router.api.responses.answers import ModelResponse, ResponseEvent
from tgi_router.api.responses.route import RESPONSES
from tgi_router.api.status import status_routes
from tgi_router.api.tgi import schemas as tgi
from tgi_router.api.tgi.generate import GENERATE, GENERATE_STREAM
from tgi_router.api.tgi.tokenize import CHAT_TOKENIZE, TOKENIZE
from tgi_router.pipeline.context import RequestContext
from tgi_router.pipeline.routes import Dialect, Route, Switch
from tgi_router.service import Service
from tgi_router.telemetry.request_log import ID_HEADER


class _Post(NamedTuple):
    """The types are for the OpenAPI document alone."""

    path: str
    route: Route | Switch
    answer: Any
    event: Any = None
    body: Any = None  # of a switch; a route names its own


_POSTS = (
    _Post(
        "/", hosted.ROOT, list[tgi.GenerateResponse] | list[list[float]], tgi.StreamResponse, tgi.CompatGenerateRequest
    ),
    _Post("/generate", GENERATE, tgi.GenerateResponse),
    _Post("/generate_stream", GENERATE_STREAM, None, tgi.StreamResponse),
    _Post("/tokenize", TOKENIZE, list[tgi.SimpleToken]),
    _Post("/chat_tokenize", CHAT_TOKENIZE, tgi.ChatTokenizeResponse),
    _Post("/embed", EMBED, list[list[float]]),
    _Post("/v1/chat/completions", CHAT_COMPLETIONS, answers.ChatCompletion, answers.ChatCompletionChunk),
    _Post("/v1/completions", COMPLETIONS, answers.Completion, answers.Completion),
    _Post("/v1/embeddings", EMBEDDINGS, answers.Embeddings),
    _Post("/v1/responses", RESPONSES, ModelResponse, ResponseEvent),
    _Post("/v1/messages", MESSAGES, AnthropicMessage, MessageEvent),
    _Post("/v1/messages/count_tokens", COUNT_TOKENS, TokenCount),
    _Post(
        "/invocations",
        hosted.INVOCATIONS,
        list[tgi.GenerateResponse] | answers.ChatCompletion | answers.Completion | list[list[float]],
        tgi.StreamResponse | answers.ChatCompletionChunk | answers.Completion,
        tgi.CompatGenerateRequest | ChatRequest | CompletionRequest,
    ),
    _Post("/v1/load_lora_adapter", LOAD_ADAPTER, str),
    _Post("/v1/unload_lora_adapter", UNLOAD_ADAPTER, str),
    _Post("/vertex", hosted.VERTEX, hosted.VertexResponse),
)
_BEARER = {"type": "http", "scheme": "bearer", "description": "The server's `--api-key`, if it has one"}
_API_KEY = {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key, in Anthropic's way"}
_FAILURES = {
    "400": "The body is not JSON",
    "401": "The key is missing or wrong",
    "413": "The body is too large",
    "415": "The content type is not JSON",
    "422": "The request is invalid",
    "424": "Generation failed",
    "429": "The model is overloaded",
}
# The dialects whose errors are all JSON: their shape, and the statuses that they change.
_JSON_ERRORS: dict[Dialect, tuple[Any, dict[int, int]]] = {
    OPENAI: (OpenAIErrorResponse, {}),
    responses_errors.RESPONSES_DIALECT: (responses_errors.ResponsesErrorResponse, responses_errors.STATUSES),
    anthropic_errors.ANTHROPIC: (anthropic_errors.AnthropicErrorResponse, anthropic_errors.STATUSES),
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The pipeline reads the bodies, so FastAPI cannot see their types."""
        if self.openapi_schema:
            return self.openapi_schema
        document = super().openapi()
        components = document.setdefault("components", {}).setdefault("schemas", {})
        document["components"]["securitySchemes"] = {"bearer": _BEARER, "x-api-key": _API_KEY}

        def describe(kind: Any) -> dict[str, Any]:
            schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
            components.update(schema.pop("$defs", {}))
            return {"schema": schema}

        for path, route, answer, event, body in _POSTS:
            operation = document["paths"][path]["post"]
            operation["security"] = [{"bearer": []}] if self.state.needs_key else [{"bearer": []}, {}]
            if route.dialect.key_header:
                operation["security"].append({route.dialect.key_header: []})
            body = route.body if isinstance(route, Route) else body
            operation["requestBody"] = {"required": True, "content": {"application/json": describe(body)}}
            kinds = {"text/plain" if answer is str else "application/json": answer, "text/event-stream": event}
            operation["responses"]["200"]["content"] = {media: describe(kind) for media, kind in kinds.items() if kind}
            shape, statuses = _JSON_ERRORS.get(route.dialect, (None, {}))
            if shape:
                errors = {"application/json": describe(shape)}
            else:
                kind = ErrorResponse | OpenAIErrorResponse if route is hosted.INVOCATIONS else ErrorResponse
                errors = {"application/json": describe(kind), "text/plain": describe(str)}
            for status, meaning in _FAILURES.items():
                written = str(statuses.get(int(status), status))
                operation["responses"][written] = {"description": meaning, "content": errors}
            if route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
                operation["responses"]["404"] = {"description": "No such adapter, or loading is off", "content": errors}
        return document


def create_app(service: Service) -> FastAPI:
    app = _App(title="Lightshard", version=service.version, openapi_url="/api-doc/openapi.json", redoc_url=None)
    app.state.needs_key = bool(service.settings.api_key)
    for path, route, *_ in _POSTS:
        function = route.translate if isinstance(route, Route) else route.choose
        app.post(path, name=function.__name__, description=function.__doc__)(_endpoint(service, route))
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


def _endpoint(service: Service, route: Route | Switch) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return RequestContext(service, route)

    return endpoint
