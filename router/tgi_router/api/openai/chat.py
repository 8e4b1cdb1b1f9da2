"""`/v1/chat/completions`: OpenAI's body becomes a conversation, and the replies' events become its choices."""

import contextlib
from typing import Any

from pydantic_core import from_json

from tgi_router.api.dialects import OPENAI
from tgi_router.api.openai import requests as wire
from tgi_router.api.openai.answers import (
    AssistantMessage,
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    Delta,
    FunctionCall,
    ToolCallDelta,
    TopLogprob,
    Usage,
)
from tgi_router.api.openai.envelopes import FINISH_REASONS, EnvelopeWriter, new_usage, token_name
from tgi_router.api.openai.functions import as_tools
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.chat.conversation import IMAGE, Conversation, Message, PastCall, Tool, ToolChoice
from tgi_router.chat.events import CallStart, Reasoning, Text, Update
from tgi_router.chat.replies import PreparedChat, prepare_chat
from tgi_router.http.errors import InvalidInput
from tgi_router.http.responses import HOLE, EventTemplate
from tgi_router.inputs.validation import check_alternatives
from tgi_router.outputs.pieces import Candidate
from tgi_router.pipeline.routes import Answer, Route, Stream, Written
from tgi_router.service import Service
from tgi_router.slices import serialised


def chat_completions(service: Service, body: wire.ChatRequest, images: Images = NO_IMAGES) -> Answer | Stream:
    """Answer a conversation."""
    prepared = read_chat(service, body, images, body.count_choices())
    job, replies, characters = prepared
    model = body.model if body.model and body.model != "tgi" else service.settings.model_id
    envelope = EnvelopeWriter(service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model)
    templates: dict[int, dict[type, EventTemplate]] = {}  # of plain updates, for each choice that has begun

    def usage() -> Usage:
        reasoning_tokens = sum(reply.reasoning_tokens for reply in replies)
        return new_usage(job.sequences[0].prompt_length, job.generated_tokens, prepared.cached_tokens, reasoning_tokens)

    def whole() -> Written:
        choices = [_write_choice(index, reply.whole(), body) for index, reply in enumerate(replies)]
        return envelope.whole(list(map(serialised, choices)), usage())

    def bare_chunk(index: int, delta: Delta) -> bytes:
        return envelope.chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def chunks() -> bytes:
        written = []
        for index, reply in enumerate(replies):
            updates = reply.take_quickly() if index in templates else reply.take()
            if isinstance(updates, tuple):
                kind, texts = updates
                written.append(templates[index][kind].fill(texts))
                continue
            for update in updates:
                if index not in templates:
                    templates[index] = {
                        Text: EventTemplate(bare_chunk(index, {"content": HOLE})),
                        Reasoning: EventTemplate(bare_chunk(index, {"reasoning_content": HOLE})),
                    }
                    # Once, and alone: OpenAI's helpers join all roles, and count a first chunk's logprobs twice.
                    written.append(bare_chunk(index, {"role": "assistant", "content": ""}))
                if update.events or update.scored or update.finish_reason:
                    written.append(envelope.chunk([_write_delta(index, update, body)]))
        if not job.unfinished and body.includes_usage:
            written.append(envelope.chunk([], usage()))
        return b"".join(written)

    return Stream(job, characters, chunks) if body.stream else Answer(job, characters, whole)


def chat_image_urls(body: wire.ChatRequest) -> list[str]:
    return read_conversation(body, takes_images=True).image_urls


CHAT_COMPLETIONS = Route(OPENAI, wire.ChatRequest, chat_completions, image_urls=chat_image_urls)


def read_chat(service: Service, body: wire.ChatRequest, images: Images, choices: int) -> PreparedChat:
    check_alternatives(service, "top_logprobs", body.top_logprobs)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = body.read_options(max_tokens, body.top_logprobs)
    return prepare_chat(service, read_conversation(body, bool(images)), options, images, choices, bool(body.logprobs))


def read_conversation(body: wire.ChatRequest, takes_images: bool = False) -> Conversation:
    body = as_tools(body)
    return Conversation(
        messages=[_read_message(message, takes_images) for message in body.messages],
        tools=[_read_tool(tool.function) for tool in body.tools or []],
        tool_choice=_read_tool_choice(body.tool_choice or "auto", body.parallel_tool_calls is not False),
        answer_grammar=body.read_grammar(),
        tool_prompt=body.tool_prompt,
        template_variables=body.chat_template_kwargs or {},
        separate_reasoning=body.separate_reasoning,
        reasoning_effort=body.reasoning_effort,
        continue_final_message=body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
    )


def _read_message(message: wire.Message, takes_images: bool) -> Message:
    extra = message.extra
    content = message.content or _first_text(extra, "refusal")
    text = content if isinstance(content, str) else "".join(_read_part(part, takes_images) for part in content)
    urls = () if isinstance(content, str) else tuple(_read_url(part) for part in content if part.type == "image_url")
    calls = [_read_call(call) for call in message.tool_calls or []]
    reasoning = _first_text(extra, "reasoning_content", "thinking", "reasoning")
    return Message(message.role, text, calls, extra, reasoning, urls)


def _first_text(fields: dict[str, Any], *names: str) -> str:
    return next((text for name in names if isinstance(text := fields.get(name), str)), "")


def _read_part(part: wire.ContentPart, takes_images: bool) -> str:
    if part.type == "image_url" and takes_images:
        return IMAGE
    if part.type == "refusal" and part.refusal is not None:
        return part.refusal
    if part.type != "text" or part.text is None:
        also = ", and `image_url` parts" if takes_images else ""
        raise InvalidInput(f"the model reads only `text` parts that have a `text`{also}. Given: {part.type[:40]!r}")
    return part.text


def _read_url(part: wire.ContentPart) -> str:
    match part.image_url:
        case {"url": str(url)} | str(url):
            return url
    raise InvalidInput('an `image_url` part needs `"image_url": {"url": URL}`')


def _read_call(call: wire.PastToolCall) -> PastCall:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = from_json(arguments.strip() or "{}")
    return PastCall(call.function.name, arguments or {}, call.model_extra or {})


def _read_tool(function: wire.FunctionDefinition) -> Tool:
    parameters = function.arguments if function.parameters is None else function.parameters
    return Tool(function.name, function.description, parameters, function.extra)


def _read_tool_choice(choice: str | wire.NamedTool | wire.AllowedToolsChoice, several: bool) -> ToolChoice:
    match choice:
        case "none" | "auto" | "required":
            return ToolChoice(choice, None, several)
        case wire.AllowedToolsChoice(allowed_tools=allowed):
            return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools], several)
    return ToolChoice("required", [choice if isinstance(choice, str) else choice.function.name], several=False)


def _write_choice(index: int, whole: Update, body: wire.ChatRequest) -> ChatChoice:
    chunk = _write_delta(index, whole, body)
    delta, reason = chunk["delta"], chunk["finish_reason"]
    assert reason
    calls, function = delta.get("tool_calls"), delta.get("function_call")
    content = delta.get("content") or (None if calls or function else "")
    message: AssistantMessage = {"role": "assistant", "content": content}
    if reasoning := delta.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if function:
        message["function_call"] = function
    if calls:
        message["tool_calls"] = [{"id": call["id"], "type": "function", "function": call["function"]} for call in calls]
    return {"index": index, "message": message, "logprobs": chunk["logprobs"], "finish_reason": reason}


def _write_delta(index: int, update: Update, body: wire.ChatRequest) -> ChatChunkChoice:
    delta: Delta = {}
    calls: list[ToolCallDelta] = []
    for event in update.events:
        if isinstance(event, Text):
            delta["content"] = delta.get("content", "") + event.text
        elif isinstance(event, Reasoning):
            delta["reasoning_content"] = delta.get("reasoning_content", "") + event.text
        elif isinstance(event, CallStart):
            function = FunctionCall(name=event.name, arguments="")
            calls.append({"index": event.number, "id": event.id, "type": "function", "function": function})
        elif calls:
            calls[-1]["function"]["arguments"] += event.text
        else:
            calls.append({"index": event.number, "function": {"arguments": event.text}})
    if calls and body.functions:
        delta["function_call"] = calls[0]["function"]
    elif calls:
        delta["tool_calls"] = calls
    scores, reason = _write_logprobs(update) if body.logprobs else None, FINISH_REASONS.get(update.finish_reason)
    if reason == "tool_calls" and body.functions:
        reason = "function_call"
    return {"index": index, "delta": delta, "logprobs": scores, "finish_reason": reason}


def _write_logprobs(update: Update) -> ChatLogprobs:
    return {
        "content": [
            {**_write_token(token), "top_logprobs": list(map(_write_token, top))} for token, top, _ in update.scored
        ]
    }


def _write_token(token: Candidate) -> TopLogprob:
    return {"token": token_name(token), "logprob": token.logprob, "bytes": list(token.data)}
