"""`/v1/messages` and `/v1/messages/count_tokens`: Anthropic's blocks become a conversation."""

from collections.abc import Iterator, Sequence

from starlette.responses import Response

from tgi_router.api.anthropic import requests as wire
from tgi_router.api.anthropic.answers import TokenCount
from tgi_router.api.anthropic.errors import ANTHROPIC
from tgi_router.api.anthropic.writer import MessageWriter
from tgi_router.api.translation import join_turns
from tgi_router.backend.images import NO_IMAGES, Images
from tgi_router.chat.conversation import IMAGE, Conversation, Message, PastCall, Tool, ToolChoice, join_paragraphs
from tgi_router.chat.rendering import render_with_images
from tgi_router.chat.replies import prepare_chat
from tgi_router.chat.tools import plan_tools
from tgi_router.http.errors import InvalidInput
from tgi_router.http.responses import json_response
from tgi_router.inputs.grammars import json_grammar
from tgi_router.inputs.prompts import locate_tokens
from tgi_router.inputs.validation import require
from tgi_router.pipeline.routes import Answer, Deferred, Route, Stream
from tgi_router.service import Service


def messages(service: Service, body: wire.MessagesRequest, images: Images = NO_IMAGES) -> Answer | Stream:
    """Answer a conversation in the shapes of Anthropic's Messages API."""
    chat = prepare_chat(service, read_conversation(body), body.read_options(None, body.stop_sequences), images)
    # Clients must send `max_tokens`, and choose it for far longer contexts. So it only lowers what fits.
    stopping = chat.job.sequences[0].request.stopping_parameters
    stopping.max_new_tokens = min(stopping.max_new_tokens, body.max_tokens)
    writer = MessageWriter(chat, body.model_name(service))
    if body.stream:
        return Stream(chat.job, chat.characters, writer.events)
    return Answer(chat.job, chat.characters, writer.whole)


def count_tokens(service: Service, body: wire.CountTokensRequest, images: Images = NO_IMAGES) -> Deferred[Response]:
    """The length of the prompt that a request to `/v1/messages` becomes, even if the model has no room for it."""
    conversation = read_conversation(body)
    prompt, _ = render_with_images(service, conversation, plan_tools(service.chat, conversation), images)
    return Deferred(
        len(prompt.text), lambda: json_response(TokenCount(input_tokens=len(locate_tokens(service, prompt))))
    )


def _image_urls(body: wire.CountTokensRequest) -> list[str]:
    return read_conversation(body).image_urls


MESSAGES = Route(ANTHROPIC, wire.MessagesRequest, messages, image_urls=_image_urls)
COUNT_TOKENS = Route(ANTHROPIC, wire.CountTokensRequest, count_tokens, counted=False, image_urls=_image_urls)


def read_conversation(body: wire.CountTokensRequest) -> Conversation:
    for name in ("mcp_servers", "container"):
        require(not getattr(body, name), f"this server runs no tools, so `{name}` cannot be used: send `tools`")
    require(body.messages, "`messages` cannot be empty")
    pieces = [Message("system", _read_text(body.system), [], {})] if body.system else []
    for message in body.messages:
        pieces += _read_message(message)
    config = body.output_config or wire.OutputConfig()
    answer = config.format or body.output_format
    thinks = body.thinking is not None and body.thinking.type != "disabled"
    return Conversation(
        messages=join_turns(pieces),
        tools=[Tool(tool.name, tool.description, tool.input_schema, {}) for tool in body.tools or []],
        tool_choice=_read_tool_choice(body.tool_choice or wire.ToolChoiceParam(type="auto")),
        answer_grammar=json_grammar(answer.schema_) if answer else None,
        tool_prompt=None,
        # Templates know the switch by one of these names.
        template_variables={"enable_thinking": thinks, "thinking": thinks, **(body.chat_template_kwargs or {})},
        separate_reasoning=True,
        reasoning_effort=config.effort,
    )


def _read_message(message: wire.MessageParam) -> Iterator[Message]:
    role = message.role
    if isinstance(message.content, str) or not message.content:
        yield Message(role, message.content if isinstance(message.content, str) else "", [], {})
        return
    for block in message.content:
        match block, role:
            case wire.TextBlockParam(text=text), _:
                yield Message(role, text, [], {})
            case wire.ImageBlockParam(source=source), "user":
                yield Message(role, IMAGE, [], {}, image_urls=(source.url,))
            case wire.ThinkingBlockParam(thinking=thinking), "assistant":
                yield Message(role, "", [], {}, reasoning=thinking)
            case wire.ToolUseBlockParam() as call, "assistant":
                yield Message(role, "", [PastCall(call.name, call.input, {"id": call.id})], {})
            case wire.ToolResultBlockParam() as result, "user":
                text = _read_text(result.content or "")
                text = f"Error: {text}" if result.is_error else text  # templates have no field for it
                blocks = result.content if isinstance(result.content, list) else []
                urls = tuple(one.source.url for one in blocks if isinstance(one, wire.ImageBlockParam))
                yield Message("tool", text, [], {"tool_call_id": result.tool_use_id}, image_urls=urls)
            case _:
                owner = "user" if block.type in ("tool_result", "image") else "assistant"
                raise InvalidInput(f"a `{block.type}` block belongs in a message of role `{owner}`. Given: `{role}`")


def _read_text(content: str | Sequence[wire.ResultBlock]) -> str:
    if isinstance(content, str):
        return content
    return join_paragraphs(block.text if isinstance(block, wire.TextBlockParam) else IMAGE for block in content)


def _read_tool_choice(choice: wire.ToolChoiceParam) -> ToolChoice:
    if choice.type != "tool":
        mode = "required" if choice.type == "any" else choice.type
        return ToolChoice(mode, None, several=not choice.disable_parallel_tool_use)
    if choice.name is None:
        raise InvalidInput("a `tool_choice` of type `tool` needs a `name`")
    return ToolChoice("required", [choice.name], several=False)
