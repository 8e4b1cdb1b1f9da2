"""`/v1/responses`: the items of its input become a conversation."""

import contextlib
from collections.abc import Sequence

from pydantic_core import from_json

from tgi_backends.options.sampling import Grammar
from tgi_router.api.responses import requests as wire
from tgi_router.api.responses.errors import RESPONSES_DIALECT
from tgi_router.api.responses.writer import ResponseWriter
from tgi_router.api.translation import join_turns
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.chat.conversation import IMAGE, Conversation, Message, PastCall, Tool, ToolChoice
from tgi_router.chat.replies import prepare_chat
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.grammars import json_grammar
from tgi_router.inputs.validation import require
from tgi_router.pipeline.routes import Answer, Route, Stream
from tgi_router.service import Service

_NEED_STORAGE = {
    "previous_response_id": "send the earlier input and output items in `input`",
    "conversation": "send the conversation's items in `input`",
    "prompt": "send the prompt's text in `instructions` or `input`",
    "background": "wait for the response, or stream it",
}


def responses(service: Service, body: wire.ResponsesRequest, images: Images = NO_IMAGES) -> Answer | Stream:
    """Answer a conversation in the shapes of OpenAI's Responses API. Nothing is stored."""
    _refuse_unsupported(body)
    chat = prepare_chat(service, read_conversation(body), body.read_options(body.max_output_tokens), images)
    writer = ResponseWriter(chat, body, body.model_name(service))
    if body.stream:
        return Stream(chat.job, chat.characters, writer.events)
    return Answer(chat.job, chat.characters, writer.whole)


RESPONSES = Route(
    RESPONSES_DIALECT, wire.ResponsesRequest, responses, image_urls=lambda body: read_conversation(body).image_urls
)


def _refuse_unsupported(body: wire.ResponsesRequest) -> None:
    for name, remedy in _NEED_STORAGE.items():
        if getattr(body, name):
            words = f"this server stores nothing, so `{name}` cannot be used: {remedy}"
            raise InvalidInput(words, code="unsupported_parameter")
    if body.top_logprobs or "message.output_text.logprobs" in (body.include or ()):
        raise InvalidInput("a response has no logprobs: use /v1/chat/completions", code="unsupported_parameter")


def read_conversation(body: wire.ResponsesRequest) -> Conversation:
    require(body.input or body.instructions, "`input` cannot be empty")
    pieces = [Message("system", body.instructions, [], {})] if body.instructions else []
    if isinstance(body.input, list):
        pieces += map(_read_item, body.input)
    elif body.input:
        pieces.append(Message("user", body.input, [], {}))
    return Conversation(
        messages=join_turns(pieces),
        tools=[Tool(tool.name, tool.description, tool.parameters, {}) for tool in body.tools or []],
        tool_choice=_read_tool_choice(body.tool_choice or "auto", body.parallel_tool_calls is not False),
        answer_grammar=_read_format(body.text),
        tool_prompt=None,
        template_variables=body.chat_template_kwargs or {},
        separate_reasoning=True,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        continue_final_message=False,  # a response is always a new turn
        add_generation_prompt=True,
    )


def _read_item(item: wire.InputItem) -> Message:
    match item:
        case wire.InputMessage():
            return Message(item.role, _read_text(item.content), [], {}, image_urls=_read_urls(item.content))
        case wire.InputReasoning():
            return Message("assistant", "", [], {}, reasoning=_read_text(item.content or item.summary or ""))
        case wire.InputFunctionCallOutput():
            urls = _read_urls(item.output)
            return Message("tool", _read_text(item.output), [], {"tool_call_id": item.call_id}, image_urls=urls)
        case wire.InputFunctionCall():
            arguments = item.arguments or "{}"
            with contextlib.suppress(ValueError):
                arguments = from_json(arguments)
            return Message("assistant", "", [PastCall(item.name, arguments or {}, {"id": item.call_id})], {})


def _read_text(content: str | Sequence[wire.Part]) -> str:
    if isinstance(content, str):
        return content
    return "".join(IMAGE if isinstance(part, wire.InputImage) else part.text for part in content)


def _read_urls(content: str | wire.Parts) -> tuple[str, ...]:
    parts = [] if isinstance(content, str) else content
    urls = tuple(part.image_url or "" for part in parts if isinstance(part, wire.InputImage))
    require(all(urls), "an `input_image` needs an `image_url`, since this server stores no files")
    return urls


def _read_tool_choice(choice: wire.Choice, several: bool) -> ToolChoice:
    match choice:
        case wire.FunctionChoice():
            return ToolChoice("required", [choice.name], several=False)
        case wire.AllowedFunctions():
            return ToolChoice(choice.mode, [tool.name for tool in choice.tools], several)
    return ToolChoice(choice, None, several)


def _read_format(text: wire.TextConfig | None) -> Grammar | None:
    if not text or not text.format or text.format.type == "text":
        return None
    return json_grammar(text.format.schema_ if isinstance(text.format, wire.SchemaFormat) else {"type": "object"})
