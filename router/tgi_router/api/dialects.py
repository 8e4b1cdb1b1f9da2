"""Errors and the ends of streams, as each API writes them."""

from typing import NotRequired

from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from tgi_router.http.errors import ApiError, BodyError
from tgi_router.http.responses import event, json_response
from tgi_router.pipeline.routes import Dialect

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 424: "server_error"}


class ErrorResponse(TypedDict):
    error: str
    error_type: str
    hint: NotRequired[str]


class OpenAIError(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None
    http_status_code: int


class OpenAIErrorResponse(TypedDict):
    error: OpenAIError
    error_type: str


def _tgi_error(error: ApiError) -> ErrorResponse:
    """`error` has TGI's exact words, which clients may compare."""
    body = ErrorResponse(error=error.words, error_type=error.error_type)
    if error.hint:
        body["hint"] = error.hint
    return body


def _tgi_refusal(error: ApiError) -> Response:
    if isinstance(error, BodyError):
        return PlainTextResponse("" if error.status == 401 else str(error), error.status)
    return json_response(_tgi_error(error), error.status)


def _openai_error(error: ApiError) -> OpenAIErrorResponse:
    """TGI's clients read `http_status_code` and `error_type`, which OpenAI lacks."""
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    details = OpenAIError(message=str(error), type=kind, param=None, code=error.code, http_status_code=error.status)
    return {"error": details, "error_type": error.error_type}


TGI = Dialect(_tgi_refusal, lambda error: event(_tgi_error(error)))
OPENAI = Dialect(
    lambda error: json_response(_openai_error(error), error.status),
    lambda error: event(_openai_error(error)),
    last_event=b"data: [DONE]\n\n",
    delays_status=True,
)
