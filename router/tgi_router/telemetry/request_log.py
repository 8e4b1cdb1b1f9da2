"""Each request's id, and its one line in the log. No field holds anything that the client wrote, but for that id."""

import re
import time
import uuid
from collections.abc import Awaitable
from typing import Any

from loguru import logger
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tgi_router.backend.jobs import Job
from tgi_router.http.connections import is_probe

ID_HEADER = "x-request-id"

_FIELDS = "lightshard.log_fields"
_ID_HEADER = ID_HEADER.encode()
_SAFE_ID = re.compile(rb"[\w.:/+=@|~-]{1,128}")
_CLIENT_LEFT = 499  # nginx's status for a request that got no answer


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived_at, request_id = time.monotonic(), _request_id(scope)
        fields = {"request_id": request_id, "method": scope["method"], "route": None, "status": _CLIENT_LEFT}
        scope[_FIELDS] = fields

        def send_with_id(message: Message) -> Awaitable[None]:  # no coroutine, since every token passes here
            if message["type"] == "http.response.start":
                fields["status"] = message["status"]
                message["headers"] = [*message.get("headers", ()), (_ID_HEADER, request_id.encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            fields["error"] = "internal"
            raise
        finally:
            if route := scope.get("route"):  # its pattern, since a path is the client's text
                fields["route"] = route.path
            fields["total_seconds"] = _rounded(time.monotonic() - arrived_at)
            text = " ".join([f"{name}={value}" for name, value in fields.items() if value is not None])
            logger.bind(fields=fields).log("DEBUG" if is_probe(scope) else "INFO", "{}", text)


def log_fields(scope: Scope) -> dict[str, Any]:
    """The request's line so far, for others to add to."""
    fields: dict[str, Any] = scope[_FIELDS]
    return fields


def job_fields(job: Job, arrived_at: float) -> dict[str, Any]:
    """Counts are sums over the sequences, and times those of the earliest."""
    sequences = job.sequences
    begun = [one for one in sequences if one.first_token_at]
    reasons = {one.finish_reason for one in sequences if one.end}
    return {
        "adapter": ",".join(sorted({one.request.adapter_id for one in sequences} - {""})) or None,
        "sequences": len(sequences),
        "prompt_tokens": sum(one.prompt_length for one in sequences),
        "cached_tokens": sum(one.cached_tokens for one in sequences),
        "generated_tokens": sum(one.generated_tokens for one in sequences),
        "queue_seconds": _rounded(min(one.started_at for one in begun) - job.queued_at) if begun else None,
        "first_token_seconds": _rounded(min(one.first_token_at for one in begun) - arrived_at) if begun else None,
        "finish_reason": ",".join(sorted(reasons)) or None,
    }


def _request_id(scope: Scope) -> str:
    given: bytes = next((value.strip() for name, value in scope["headers"] if name == _ID_HEADER), b"")
    return given.decode() if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex


def _rounded(seconds: float) -> float:
    return round(seconds, 4)
