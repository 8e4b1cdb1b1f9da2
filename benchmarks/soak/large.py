"""Requests that would take gigabytes, or hold up others, if the limits in docs/api.md did not refuse them."""

import json
from functools import cache
from typing import Any

PAYLOAD_LIMIT = 2_000_000

_CHAT = "/v1/chat/completions"
_HELLO = [{"role": "user", "content": "Hello"}]


@cache
def refused_requests() -> list[tuple[str, bytes, int]]:
    """Each one's path, body and status."""
    nested: dict[str, Any] = {"enum": [0] * 100_000}
    for _ in range(180):
        nested = {"items": nested}
    requests = [
        (_CHAT, {"messages": _HELLO, "model": "m" * 1_900_000, "n": 100, "stream": True}, 422),
        (_CHAT, {"messages": _HELLO * 8000, "chat_template_kwargs": {"eos_token": "e" * 1_000_000}}, 422),
        (_CHAT, {"messages": _HELLO, "tools": [{"function": {"name": "f", "parameters": nested}}]}, 422),
        (_CHAT, {"messages": _HELLO, "n": 100, "response_format": {"type": "regex", "value": "x" * 400_000}}, 422),
        ("/tokenize", {"inputs": "1," * 995_000}, 422),
        ("/v1/completions", {"prompt": [300] * 300_000, "n": 100, "echo": True, "logprobs": 5}, 422),
        ("/generate", {"inputs": "a" * PAYLOAD_LIMIT}, 413),
    ]
    return [(path, json.dumps(body).encode(), status) for path, body, status in requests]
