"""A chat request's messages and tools, as the model's template expects them."""

import json
from typing import Any

from pydantic_core import from_json

from tgi_backends.text.chat import Prompt, TemplateError
from tgi_router.errors import InvalidInput, TemplateFailed
from tgi_router.openai.requests import ChatRequest, ContentPart, Message, PastToolCall, Tool
from tgi_router.openai.tools import TAGGED, ToolPlan, taught_format
from tgi_router.service import Service
from tgi_router.validation import require

_RESERVED_VARIABLES = ("messages", "tools")


def render_conversation(service: Service, body: ChatRequest, plan: ToolPlan | None) -> Prompt:
    require(body.messages, "`messages` cannot be empty")
    variables = body.chat_template_kwargs or {}
    for name in _RESERVED_VARIABLES:
        require(name not in variables, f"`chat_template_kwargs` cannot set `{name}`")
    template = service.chat.source
    knows_tools = taught_format(service.chat) is not None
    messages = [_write_message(message, template, knows_tools) for message in body.messages]
    tools = [_write_tool(tool) for tool in body.tools or [] if plan and tool.function.name in plan.schemas]
    if plan and (note := body.tool_prompt if knows_tools else _explain(tools, plan, body.tool_prompt)):
        asker = next((message for message in reversed(messages) if message["role"] == "user"), messages[0])
        asker["content"] += f"\n\n{note}"
    try:
        return service.chat.render(messages, tools if tools and knows_tools else None, **variables)
    except TemplateError as error:
        raise TemplateFailed(str(error)) from None


def _write_message(message: Message, template: str | None, knows_tools: bool) -> dict[str, Any]:
    role, content = message.role, message.content or ""
    if role == "developer" and role not in (template or ""):
        role = "system"
    elif role == "tool" and template is None:  # a chat made of role ids has only the two speakers
        role = "user"
    text = content if isinstance(content, str) else "".join(map(_read_part, content))
    written = {name: value for name, value in (message.model_extra or {}).items() if value is not None}
    written |= {"role": role, "content": text}
    calls = [_write_call(call) for call in message.tool_calls or []]
    if calls and knows_tools:
        written["tool_calls"] = calls
    elif calls:  # as the model was told to write them
        lines = [TAGGED.write(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        written["content"] = "\n".join([text, *lines] if text else lines)
    return written


def _read_part(part: ContentPart) -> str:
    if part.type != "text" or part.text is None:
        raise InvalidInput(f"the model reads only `text` parts that have a `text`. Given: {part.type[:40]!r}")
    return part.text


def _write_call(call: PastToolCall) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text, and templates expect the object."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments)
        except ValueError:
            arguments = call.function.arguments
    return {
        "type": "function",
        **(call.model_extra or {}),
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _write_tool(tool: Tool) -> dict[str, Any]:
    function = tool.function.model_dump(exclude_none=True)
    if "arguments" in function:
        function.setdefault("parameters", function.pop("arguments"))
    return {"type": "function", "function": function}


def _explain(tools: list[dict[str, Any]], plan: ToolPlan, instruction: str | None) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    if instruction is None:
        example = TAGGED.write("TOOL_NAME", {"PARAMETER": "VALUE"})
        instruction = f"To call a tool, write:\n{example}"
        if not plan.required:
            instruction += "\nIf no tool is needed, or you have its result, answer in plain words."
    return f"You can call these tools:\n{listing}\n{instruction}"
