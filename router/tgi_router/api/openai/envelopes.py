"""What the answers of chat and completions share."""

import secrets
import time
from typing import Any

import orjson

from tgi_router.api.openai.answers import Envelope, FinishReason, Usage
from tgi_router.outputs.pieces import Candidate
from tgi_router.pipeline.routes import Written
from tgi_router.service import Service

FINISH_REASONS: dict[str | None, FinishReason] = {
    "length": "length",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "tool_calls": "tool_calls",
}


class EnvelopeWriter:
    """Puts an answer's id, model and usage around its choices."""

    def __init__(self, service: Service, id_prefix: str, kind: str, model: str) -> None:
        self._envelope = Envelope(
            id=f"{id_prefix}-{secrets.token_hex(12)}",
            object=kind,
            created=int(time.time()),
            model=model,
            system_fingerprint=service.fingerprint,
        )
        self._head = b"data: " + orjson.dumps(self._envelope)[:-1]  # serialised once for all of a stream's events

    def whole(self, choices: list[orjson.Fragment], usage: Usage) -> Written:
        content = {**self._envelope, "choices": choices, "usage": usage}
        return Written(content, usage["prompt_tokens"], usage["completion_tokens"])

    def chunk(self, choices: list[Any], usage: Usage | None = None) -> bytes:
        return b'%b,"choices":%b,"usage":%b}\n\n' % (self._head, orjson.dumps(choices), orjson.dumps(usage))


def new_usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int, reasoning_tokens: int = 0) -> Usage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def token_name(token: Candidate) -> str:
    """The token's text, or OpenAI's spelling of part of a character."""
    try:
        return token.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.data)
