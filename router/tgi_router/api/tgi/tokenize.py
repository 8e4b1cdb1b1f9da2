"""`/tokenize` and `/chat_tokenize`."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tgi_backends.text.chat import Prompt
from tgi_backends.text.vocabulary import Span
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.api.tgi.schemas import SimpleToken, TokenizeRequest
from tgi_router.chat.rendering import render_conversation
from tgi_router.chat.tools import plan_tools
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.prompts import count_past
from tgi_router.pipeline.context import RequestContext
from tgi_router.service import Service
from tgi_router.settings import MAX_LISTED_TOKENS

# Serialising holds the interpreter, and so everyone's tokens, for as long as it takes.
_TOKENS_AT_ONCE = 2048


async def tokenize(context: RequestContext, value: Any) -> Response:
    """The tokens of a prompt, with their offsets in UTF-8 bytes."""
    context.hold(1)
    text, service = (await context.read(TokenizeRequest, value)).inputs, context.service
    locate = partial(service.tokenizer.encode_with_offsets, text)
    return await context.prepare(lambda: _write_tokens(text, _limited_spans(service, text, locate)))


async def chat_tokenize(context: RequestContext, value: Any) -> Response:
    """The prompt that a chat request becomes, and its tokens."""
    context.hold(1)
    body, service = await context.read(ChatRequest, value), context.service
    prompt = await context.prepare(lambda: render_conversation(service, body, plan_tools(service.chat, body)))
    return await service.prepare(len(prompt.text), lambda: _write_chat(service, prompt))  # the body may be far smaller


def _limited_spans(service: Service, prompt: str | Prompt, locate: Callable[[], list[Span]]) -> list[Span]:
    limit = max(MAX_LISTED_TOKENS, service.model.max_input_tokens)
    if count := count_past(service, prompt, limit):
        raise _too_many(limit, f"more than {count}")
    spans = locate()
    if len(spans) > limit:
        raise _too_many(limit, len(spans))
    return spans


def _too_many(limit: int, given: int | str) -> InvalidInput:
    return InvalidInput(f"up to {limit} tokens are listed at once: send the text in parts. Given: {given}")


def _write_chat(service: Service, prompt: Prompt) -> Response:
    spans = _limited_spans(service, prompt, prompt.spans)
    ending = b',"templated_text":%b}' % orjson.dumps(prompt.text)
    return _write_tokens(prompt.text, spans, b'{"tokenize_response":', ending)


def _write_tokens(text: str, spans: list[Span], opening: bytes = b"", ending: bytes = b"") -> Response:
    data = text.encode()
    begins_character = np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80
    offsets = np.flatnonzero(begins_character)
    tables = [
        np.array(spans[first : first + _TOKENS_AT_ONCE], np.uint32) for first in range(0, len(spans), _TOKENS_AT_ONCE)
    ]
    for table in tables:
        table[:, 1:] = offsets[table[:, 1:]]
    parts = _parts(data, tables, opening, ending)
    return _InParts(parts) if len(tables) > 1 else Response(b"".join(parts), media_type="application/json")


def _parts(data: bytes, tables: list[np.ndarray], opening: bytes, ending: bytes) -> Iterator[bytes]:
    yield opening + b"["
    for number, table in enumerate(tables):
        tokens: list[SimpleToken] = [
            {"id": token, "text": data[start:stop].decode(), "start": start, "stop": stop}
            for token, start, stop in table.tolist()
        ]
        yield (b"," if number else b"") + orjson.dumps(tokens)[1:-1]
    yield b"]" + ending


class _InParts(Response):
    """JSON that is written only as fast as the client reads, since it can be fifty times the size of the text."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        for part in self._parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": b""})
