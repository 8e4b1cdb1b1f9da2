"""Past calls and their results, in the shape that a chat template needs."""

import hashlib
import itertools
import re
from collections import deque
from typing import Any

from tgi_backends.text.chat import NULL, Chat
from tgi_backends.text.controls import Quoted
from tgi_router.chat.conversation import Message, PastCall
from tgi_router.chat.tools.formats import quote
from tgi_router.chat.tools.probing import ToolSupport

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def fit_history(messages: list[Message], support: ToolSupport) -> list[Message]:
    messages = [one._replace(calls=[_with_object(call, support) for call in one.calls]) for one in messages]
    if support.ids != "any":
        messages = _with_own_ids(messages, support)
    if support.one_call_a_turn:
        messages = _one_call_a_turn(messages)
    if support.null_content:
        messages = [part for message in messages for part in _text_apart(message)]
    return messages


def write_calls(chat: Chat, message: Message, support: ToolSupport, as_field: bool) -> dict[str, Any]:
    """The fields of a message with calls. Unless `as_field`, they join its text, as the model would write them."""
    if not as_field:
        calls = support.format.write([(chat.quote(call.name), chat.quote(call.arguments)) for call in message.calls])
        text = chat.quote(message.text, message.role == "assistant")
        return {"content": Quoted(f"{text}\n{calls}" if text else calls)}
    written = []
    for name, arguments, extra in message.calls:
        arguments = quote(arguments) if support.arguments_as_text and not isinstance(arguments, str) else arguments
        written.append({"type": "function", **extra, "function": {"name": name, "arguments": arguments}})
    return {"content": NULL if support.null_content else message.text, "tool_calls": written}


def _with_object(call: PastCall, support: ToolSupport) -> PastCall:
    if call.arguments is None:
        return call._replace(arguments={})
    if support.format.keyed and not isinstance(call.arguments, dict):  # the format has no other place for them
        return call._replace(arguments={"arguments": call.arguments})
    return call


def _with_own_ids(messages: list[Message], support: ToolSupport) -> list[Message]:
    """A result takes the new id of the call that it names, or else of the first that has no result yet."""
    numbers, renamed = itertools.count(), []
    waiting: dict[str, deque[str]] = {}  # the new ids by the old
    for message in messages:
        if message.calls:
            calls, waiting = [], {}
            for call in message.calls:
                old = str(call.extra.get("id"))
                new = f"functions.{call.name}:{next(numbers)}" if support.ids == "named" else _short(old, next(numbers))
                waiting.setdefault(old, deque()).append(new)
                calls.append(call._replace(extra={**call.extra, "id": new}))
            message = message._replace(calls=calls)
        elif message.role == "tool":
            old = str(message.extra.get("tool_call_id"))
            key = old if old in waiting else next(iter(waiting), None)
            new = _short(old, 0) if key is None else waiting[key].popleft()
            if key is not None and not waiting[key]:
                del waiting[key]
            message = message._replace(extra={**message.extra, "tool_call_id": new})
        renamed.append(message)
    return renamed


def _short(call_id: str, number: int) -> str:
    """The same in each request of a conversation, so that its prefix stays cached."""
    return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(f"{number} {call_id!a}".encode()).hexdigest()[:9]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls become a call and its result, and then the next."""
    turns, rest = [], deque(messages)
    while rest:
        message = rest.popleft()
        if len(message.calls) < 2:
            turns.append(message)
            continue
        results: dict[str, deque[Message]] = {}
        while rest and rest[0].role == "tool":
            result = rest.popleft()
            results.setdefault(str(result.extra.get("tool_call_id")), deque()).append(result)
        for place, call in enumerate(message.calls):
            turns.append((Message(message.role, "", [], {}) if place else message)._replace(calls=[call]))
            if own := results.get(str(call.extra.get("id"))):
                turns.append(own.popleft())
        turns += itertools.chain(*results.values())
    return turns


def _text_apart(message: Message) -> list[Message]:
    if not (message.calls and message.text):
        return [message]
    return [Message(message.role, message.text, [], {}), message._replace(text="")]
