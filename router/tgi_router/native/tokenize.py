"""`/tokenize` and `/chat_tokenize`."""

import itertools
from typing import Any

import orjson
from starlette.responses import Response

from tgi_backends.text.vocabulary import Span
from tgi_router.exchange import Exchange
from tgi_router.native.schemas import SimpleToken, TokenizeRequest
from tgi_router.openai.conversation import render_conversation
from tgi_router.openai.requests import ChatRequest
from tgi_router.openai.tools import plan_tools
from tgi_router.service import Service

# Serialising holds the interpreter, and so everyone's tokens, for as long as it takes.
_TOKENS_AT_ONCE = 2048


async def tokenize(exchange: Exchange, value: Any) -> Response:
    """The tokens of a prompt, with their offsets in UTF-8 bytes."""
    exchange.hold(1)
    text, tokenizer = (await exchange.read(TokenizeRequest, value)).inputs, exchange.service.tokenizer
    body = await exchange.prepare(lambda: _write_tokens(text, tokenizer.encode_with_offsets(text)))
    return Response(body, media_type="application/json")


async def chat_tokenize(exchange: Exchange, value: Any) -> Response:
    """The prompt that a chat request becomes, and its tokens."""
    exchange.hold(1)
    body = await exchange.read(ChatRequest, value)
    return Response(await exchange.prepare(lambda: _write_chat(exchange.service, body)), media_type="application/json")


def _write_chat(service: Service, body: ChatRequest) -> bytes:
    prompt = render_conversation(service, body, plan_tools(service.chat, body))
    spans = service.tokenizer.encode_with_offsets(prompt.text, add_special_tokens=False)
    if [token for token, _, _ in spans] != prompt.ids:  # role ids are not made from text
        spans = [(token, 0, 0) for token in prompt.ids]
    tokens = _write_tokens(prompt.text, spans)
    return b'{"tokenize_response":%b,"templated_text":%b}' % (tokens, orjson.dumps(prompt.text))


def _write_tokens(text: str, spans: list[Span]) -> bytes:
    sizes = (len(character.encode()) for character in text)
    offsets = range(len(text) + 1) if text.isascii() else list(itertools.accumulate(sizes, initial=0))
    parts = []
    for first in range(0, len(spans), _TOKENS_AT_ONCE):
        tokens: list[SimpleToken] = [
            {"id": token, "text": text[start:stop], "start": offsets[start], "stop": offsets[stop]}
            for token, start, stop in spans[first : first + _TOKENS_AT_ONCE]
        ]
        parts.append(orjson.dumps(tokens)[1:-1])
    return b"[%b]" % b",".join(parts)
