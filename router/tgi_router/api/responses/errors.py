"""Errors, as OpenAI's Responses API writes them."""

from starlette.responses import Response
from typing_extensions import TypedDict

from tgi_router.http.errors import ApiError
from tgi_router.http.responses import json_response
from tgi_router.pipeline.routes import Dialect

STATUSES = {422: 400, 424: 500}  # where they differ from TGI's
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 424: "server_error"}


class ResponsesError(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ResponsesErrorResponse(TypedDict):
    error: ResponsesError


def write_error(error: ApiError) -> ResponsesError:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"message": str(error), "type": kind, "param": None, "code": error.code}


def _refusal(error: ApiError) -> Response:
    # The clients would repeat a 500, though the router has already tried the request again where that could help.
    headers = {"x-should-retry": "false"} if error.status == 424 else None
    return json_response({"error": write_error(error)}, STATUSES.get(error.status, error.status), headers)


# A stream's failure is left to `ResponseWriter`, since each event needs its number.
RESPONSES_DIALECT = Dialect(_refusal, lambda error: b"", delays_status=True)
