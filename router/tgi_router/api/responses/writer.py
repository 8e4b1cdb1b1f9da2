"""A reply becomes a response, or the numbered events that build one."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

import orjson
from pydantic_core import to_json

from tgi_router.api.blocks import Block, BlockReader, Change
from tgi_router.api.responses.answers import ItemStatus, ModelResponse, OutputItem, OutputPart, ResponseUsage
from tgi_router.api.responses.errors import write_error
from tgi_router.api.responses.requests import ResponsesRequest
from tgi_router.chat.replies import PreparedChat
from tgi_router.http.responses import named_event
from tgi_router.pipeline.routes import Written

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponseWriter:
    def __init__(self, chat: PreparedChat, body: ResponsesRequest, model: str) -> None:
        self._chat = chat
        self._model = model
        self._settings = _repeat_settings(body)
        self._id = secrets.token_hex(12)
        self._created_at = int(time.time())
        self._reader = BlockReader()
        self._numbers = itertools.count()
        self._begun = False

    def whole(self) -> Written:
        self._reader.read(self._chat.replies[0].whole())
        usage = self._usage()
        return Written(self._response(), usage["input_tokens"], usage["output_tokens"])

    def events(self) -> bytes:
        return b"".join(self._events())

    def _events(self) -> Iterator[bytes]:
        if not self._begun:
            self._begun = True
            yield self._event("response.created", response=self._response())
            yield self._event("response.in_progress", response=self._response())
        for update in self._chat.replies[0].take():
            for change in self._reader.read(update):
                yield from self._change_events(change)
        if self._chat.job.error:
            error = write_error(self._chat.job.error)
            # The fields stand alone in the event's schema, but the Python client raises only if they are nested too.
            yield self._event("error", code=error["code"], message=error["message"], param=None, error=error)
            failure = {"status": "failed", "error": {"code": "server_error", "message": error["message"]}}
            yield self._event("response.failed", response=self._response() | failure)
        elif self._reader.finish_reason:
            response = self._response()
            yield self._event(f"response.{response['status']}", response=response)

    def _change_events(self, change: Change) -> Iterator[bytes]:
        what, block, text = change
        name, has_part = f"response.{_TEXT_EVENTS[block.kind]}", block.kind != "call"
        place: dict[str, Any] = {"item_id": self._item_id(block), "output_index": block.index}
        if has_part:
            place["content_index"] = 0
        scores: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        if what == "delta":
            yield self._event(f"{name}.delta", **place, delta=text, **scores)
        elif what == "start":
            yield self._event("response.output_item.added", output_index=block.index, item=self._item(block, True))
            if has_part:
                yield self._event("response.content_part.added", **place, part=_part(block, ""))
        else:
            if has_part:
                yield self._event(f"{name}.done", **place, text=block.text, **scores)
                yield self._event("response.content_part.done", **place, part=_part(block, block.text))
            else:
                yield self._event(f"{name}.done", **place, name=block.name, arguments=block.text)
            yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _response(self) -> dict[str, Any]:
        reason = self._reader.finish_reason
        response = ModelResponse(
            id=f"resp_{self._id}",
            object="response",
            created_at=self._created_at,
            model=self._model,
            status="in_progress" if not reason else "incomplete" if reason == "length" else "completed",
            error=None,
            incomplete_details={"reason": "max_output_tokens"} if reason == "length" else None,
            output=[self._item(block) for block in self._reader.blocks],
            usage=self._usage() if reason else None,
        )
        return {**response, **self._settings}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block, just_added: bool = False) -> OutputItem:
        status: ItemStatus = "in_progress" if just_added else "completed" if block.complete else "incomplete"
        item_id, text = self._item_id(block), "" if just_added else block.text
        if block.kind == "call":
            return {
                "type": "function_call",
                "id": item_id,
                "status": status,
                "call_id": block.call_id,
                "name": block.name,
                "arguments": text,
            }
        content = [] if just_added else [_part(block, text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", "id": item_id, "status": status, "summary": [], "content": content}
        return {"type": "message", "id": item_id, "status": status, "role": "assistant", "content": content}

    def _usage(self) -> ResponseUsage:
        prompt, generated = self._chat.job.sequences[0].prompt_length, self._chat.job.generated_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": self._chat.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._chat.replies[0].reasoning_tokens},
            "total_tokens": prompt + generated,
        }


def _part(block: Block, text: str) -> OutputPart:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _repeat_settings(body: ResponsesRequest) -> dict[str, orjson.Fragment]:
    """Serialised once, and by pydantic, since orjson refuses the integers past 64 bits that a schema may have."""
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": body.text if body.text and body.text.format else {"format": {"type": "text"}},
        "reasoning": body.reasoning,
        "metadata": body.metadata or {},
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }
    return {name: orjson.Fragment(to_json(value, by_alias=True)) for name, value in settings.items()}
