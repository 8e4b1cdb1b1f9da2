"""Errors, as Anthropic's API writes them."""

from typing import Literal

from starlette.responses import Response
from typing_extensions import TypedDict

from tgi_router.http.errors import ApiError
from tgi_router.http.responses import json_response, named_event
from tgi_router.pipeline.routes import Dialect

STATUSES = {422: 400, 424: 500, 429: 529}  # where they differ from TGI's
_TYPES = {401: "authentication_error", 413: "request_too_large", 424: "api_error", 429: "overloaded_error"}


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicErrorResponse(TypedDict):
    type: Literal["error"]
    error: AnthropicError


def _write_error(error: ApiError) -> AnthropicErrorResponse:
    # These errors have no code, so clients know by Anthropic's words when to shorten a conversation.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    return {"type": "error", "error": {"type": _TYPES.get(error.status, "invalid_request_error"), "message": message}}


def _refusal(error: ApiError) -> Response:
    # The clients would repeat a 500, though the router has already tried the request again where that could help.
    headers = {"x-should-retry": "false"} if error.status == 424 else None
    return json_response(_write_error(error), STATUSES.get(error.status, error.status), headers)


ANTHROPIC = Dialect(
    _refusal, lambda error: named_event(_write_error(error)), delays_status=True, key_header="x-api-key"
)
