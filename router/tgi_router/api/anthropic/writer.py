"""A reply becomes one of Anthropic's messages, or the events that build one."""

import secrets
from collections.abc import Iterator

import orjson
from pydantic_core import from_json

from tgi_router.api.anthropic.answers import (
    AnthropicMessage,
    ContentBlock,
    MessageEnding,
    MessageEvent,
    MessageUsage,
    StopReason,
)
from tgi_router.api.blocks import Block, BlockReader, Change
from tgi_router.chat.replies import PreparedChat
from tgi_router.http.responses import named_event
from tgi_router.pipeline.routes import Written

_STOP_REASONS: dict[str | None, StopReason] = {
    "length": "max_tokens",
    "eos_token": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
}
# The type of a block's deltas, and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# Never checked. Clients send thinking back as such only if it has a signature.
_SIGNATURE = "unsigned"


class MessageWriter:
    def __init__(self, chat: PreparedChat, model: str) -> None:
        self._chat = chat
        self._model = model
        self._reader = BlockReader()
        self._begun = False

    def whole(self) -> Written:
        job = self._chat.job
        self._reader.read(self._chat.replies[0].whole())
        return Written(self._message(), job.sequences[0].prompt_length, job.generated_tokens)

    def events(self) -> bytes:
        return b"".join(map(named_event, self._events()))

    def _events(self) -> Iterator[MessageEvent]:
        if not self._begun:
            self._begun = True
            yield {"type": "message_start", "message": self._message()}
        for update in self._chat.replies[0].take():
            for change in self._reader.read(update):
                yield from _change_events(change)
        if self._reader.finish_reason:
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _message(self) -> AnthropicMessage:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [_write_block(block, block.text, _SIGNATURE) for block in self._reader.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> MessageEnding:
        reason = _STOP_REASONS.get(self._reader.finish_reason)
        stop = self._chat.replies[0].stop_sequence if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> MessageUsage:
        job, cached = self._chat.job, self._chat.cached_tokens
        return {
            "input_tokens": job.sequences[0].prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.generated_tokens if self._reader.finish_reason else 0,
            "output_tokens_details": {"thinking_tokens": self._chat.replies[0].reasoning_tokens},
        }


def _change_events(change: Change) -> Iterator[MessageEvent]:
    what, block, text = change
    if what == "start":
        yield {"type": "content_block_start", "index": block.index, "content_block": _write_block(block, "", "")}
    elif what == "delta":
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}
    else:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}


def _write_block(block: Block, text: str, signature: str) -> ContentBlock:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _write_input(text)}


def _write_input(arguments: str) -> orjson.Fragment:
    """The model's own text, so that its numbers stay exact. A call that was cut short has no input."""
    try:
        from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return orjson.Fragment("{}")
    return orjson.Fragment(arguments)
