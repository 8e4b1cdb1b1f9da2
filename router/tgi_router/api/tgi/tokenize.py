"""`/tokenize` and `/chat_tokenize`."""

from collections.abc import Iterator

import numpy as np
import orjson
from starlette.responses import Response

from tgi_backends.text.vocabulary import Span
from tgi_router.api.dialects import TGI
from tgi_router.api.openai.chat import chat_image_urls, read_conversation
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.api.tgi.schemas import SimpleToken, TokenizeRequest
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.chat.rendering import render_with_images
from tgi_router.chat.tools import plan_tools
from tgi_router.http.responses import JsonInParts
from tgi_router.inputs.images import expand_markdown, markdown_urls
from tgi_router.inputs.prompts import locate_tokens
from tgi_router.pipeline.routes import Deferred, Route
from tgi_router.service import Service

# The answer can be fifty times the size of the text, and no other request runs while a part of it is serialised.
_TOKENS_AT_ONCE = 2048


def tokenize(service: Service, body: TokenizeRequest, images: Images = NO_IMAGES) -> Deferred[Response]:
    """The tokens of a prompt, with their offsets in UTF-8 bytes."""
    prompt = expand_markdown(service, body.inputs, images)
    text = prompt if isinstance(prompt, str) else prompt.text
    return Deferred(len(text.encode()), lambda: _write_tokens(text, locate_tokens(service, prompt)))


def chat_tokenize(service: Service, body: ChatRequest, images: Images = NO_IMAGES) -> Deferred[Response]:
    """The prompt that a chat request becomes, and its tokens."""
    conversation = read_conversation(body, bool(images))
    prompt, _ = render_with_images(service, conversation, plan_tools(service.chat, conversation), images)

    def write() -> Response:
        spans = locate_tokens(service, prompt)
        ending = b',"templated_text":%b}' % orjson.dumps(prompt.text)
        return _write_tokens(prompt.text, spans, b'{"tokenize_response":', ending)

    return Deferred(len(prompt.text), write)


TOKENIZE = Route(TGI, TokenizeRequest, tokenize, counted=False, image_urls=lambda body: markdown_urls([body.inputs]))
CHAT_TOKENIZE = Route(TGI, ChatRequest, chat_tokenize, counted=False, image_urls=chat_image_urls)


def _write_tokens(text: str, spans: list[Span], opening: bytes = b"", ending: bytes = b"") -> Response:
    data = text.encode()
    begins_character = np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80
    offsets = np.flatnonzero(begins_character)  # turns a span's offsets in characters into bytes
    tables = [
        np.array(spans[first : first + _TOKENS_AT_ONCE], np.uint32) for first in range(0, len(spans), _TOKENS_AT_ONCE)
    ]
    for table in tables:
        table[:, 1:] = offsets[table[:, 1:]]
    parts = _parts(data, tables, opening, ending)
    return JsonInParts(parts) if len(tables) > 1 else Response(b"".join(parts), media_type="application/json")


def _parts(data: bytes, tables: list[np.ndarray], opening: bytes, ending: bytes) -> Iterator[bytes]:
    yield opening + b"["
    for number, table in enumerate(tables):
        tokens: list[SimpleToken] = [
            {"id": token, "text": data[start:stop].decode(), "start": start, "stop": stop}
            for token, start, stop in table.tolist()
        ]
        yield (b"," if number else b"") + orjson.dumps(tokens)[1:-1]
    yield b"]" + ending
