"""A conversation becomes a prompt, through the chat template. If that ignores tools, they go in as plain text."""

import contextlib
import itertools
import json
from typing import Any

from tgi_backends.text.chat import Chat, Prompt, TemplateError
from tgi_backends.text.controls import Quoted
from tgi_router.backend.images import Images
from tgi_router.backend.jobs import Files
from tgi_router.chat.conversation import IMAGE, Conversation, Message, Tool
from tgi_router.chat.reasoning.formats import with_past_reasoning
from tgi_router.chat.tools import ToolPlan
from tgi_router.chat.tools.history import fit_history, write_calls
from tgi_router.chat.tools.probing import ToolSupport, tool_support
from tgi_router.http.errors import TemplateFailed
from tgi_router.inputs.images import expand_chat
from tgi_router.inputs.validation import require
from tgi_router.service import Service

_RESERVED_VARIABLES = ("messages", "tools")


def render_with_images(
    service: Service, conversation: Conversation, plan: ToolPlan | None, images: Images
) -> tuple[Prompt, Files]:
    prompt, urls = render_conversation(service.chat, conversation, plan)
    return expand_chat(service, prompt, urls, images), tuple(images[url].file for url in urls)


def render_conversation(chat: Chat, conversation: Conversation, plan: ToolPlan | None) -> tuple[Prompt, list[str]]:
    """The prompt, and the URLs for its images' placeholders.

    `chat.quote` keeps control tokens that a client typed as text. `Quoted` marks our own text, where they count.
    """
    require(conversation.messages, "`messages` cannot be empty")
    variables = conversation.variables
    require(
        not (conversation.continue_final_message and conversation.add_generation_prompt),
        "`continue_final_message` and `add_generation_prompt` cannot both be true",
    )
    for name in _RESERVED_VARIABLES:
        require(name not in variables, f"`chat_template_kwargs` cannot set `{name}`")
    source = "".join(chat.templates.values())
    support, history = tool_support(chat), conversation.messages
    tools = [_write_tool(tool, support) for tool in conversation.tools if plan and tool.name in plan.schemas]
    explains_tools = support.lists_tools
    # A model's template for tools is used only with tools, and its other one may not know calls.
    writes_calls = support.writes_calls and (bool(tools and explains_tools) or "tool_calls" in (chat.source or ""))
    results_have_images = any(message.image_urls for message in history if message.role == "tool")
    results = [message.text.strip() for message in history if message.role == "tool"]
    if results or any(message.calls for message in history):
        history = fit_history(history, support)
    if results_have_images and writes_calls:
        history = _images_after_results(history)
    urls = [url for message in history for url in message.image_urls]
    messages = [_write_message(chat, message, source, writes_calls) for message in history]
    instruction = chat.quote(conversation.tool_prompt, keep_tags=True)
    if plan and (note := instruction if explains_tools else _explain(chat.quote(tools), plan, instruction)):
        asker = next((message for message in reversed(messages) if message["role"] == "user"), messages[0])
        text = asker["content"] if isinstance(asker["content"], str) else ""
        asker["content"] = Quoted(f"{note}\n\n{chat.quote(text)}")

    def render(turns: list[dict[str, Any]]) -> Prompt:
        try:
            turns = list(map(_with_image_parts, turns)) if urls else turns
            return chat.render(turns, tools if tools and explains_tools else None, **variables)
        except TemplateError as error:
            raise TemplateFailed(str(error)) from None

    if not results or writes_calls:
        return render(messages), urls
    # A template that has never heard of tools may print their role, drop it or refuse it.
    with contextlib.suppress(TemplateFailed):
        if not results_have_images and results[-1] in (prompt := render(messages)).text:
            return prompt, urls
    return render(_results_as_user_turns(chat, messages)), urls


def _with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content := message["content"], str) or IMAGE not in content:
        return message
    parts: list[dict[str, str]] = []
    for text in content.split(IMAGE):
        parts += [{"type": "text", "text": type(content)(text)}] if text else []  # `Quoted` stays so
        parts.append({"type": "image"})
    return message | {"content": parts[:-1]}


def _images_after_results(history: list[Message]) -> list[Message]:
    """Templates print a tool's result as text, so its images follow in a turn of the user's."""
    messages: list[Message] = []
    for are_results, group in itertools.groupby(history, lambda message: message.role == "tool"):
        run = list(group)
        if are_results and (urls := tuple(url for message in run for url in message.image_urls)):
            run = [message._replace(text=message.text.replace(IMAGE, ""), image_urls=()) for message in run]
            run.append(Message("user", IMAGE * len(urls), [], {}, image_urls=urls))
        messages += run
    return messages


def _results_as_user_turns(chat: Chat, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    turns = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            blocks = [f"<tool_response>\n{chat.quote(message['content'])}\n</tool_response>" for message in run]
            turns.append({"role": "user", "content": Quoted("\n".join(blocks))})
        else:
            turns += run
    return turns


def _write_message(chat: Chat, message: Message, source: str, writes_calls: bool) -> dict[str, Any]:
    """`source` is the template's, which shows the roles and fields that it knows."""
    role = "system" if message.role == "developer" and message.role not in source else message.role
    written = {**message.extra, "role": role, "content": message.text}
    if message.calls:
        written |= write_calls(chat, message, tool_support(chat), as_field=writes_calls)
    return with_past_reasoning(written, message.reasoning, source)


def _write_tool(tool: Tool, support: ToolSupport) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters, **tool.extra}
    if support.whole_tools or support.described_arguments:
        fields["description"] = tool.description or ""
        schema: dict[str, Any] = {"type": "object", "properties": {}, **(tool.parameters or {})}
        fields["parameters"] = schema
        if support.described_arguments and isinstance(members := schema["properties"], dict):
            schema["properties"] = {
                key: {"description": ""} | one if isinstance(one, dict) else one for key, one in members.items()
            }
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def _explain(tools: list[dict[str, Any]], plan: ToolPlan, instruction: str | None) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    if instruction is None:
        example = plan.format.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
        optional = (
            "Most requests need no tool: answer those directly. Call a tool when it has the information asked for."
        )
        instruction = f"A call looks like this:\n{example}\n{'Reply with a call.' if plan.required else optional}"
    return f"You have these tools:\n{listing}\n{instruction}"
