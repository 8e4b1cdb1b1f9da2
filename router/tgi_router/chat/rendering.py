"""A chat request's messages and tools, as the model's template expects them."""

import contextlib
import itertools
import json
from typing import Any

from pydantic_core import from_json

from tgi_backends.text.chat import Chat, Prompt, TemplateError
from tgi_backends.text.controls import Quoted
from tgi_router.api.openai.requests import ChatRequest, ContentPart, Message, PastToolCall, Tool
from tgi_router.chat.tools import TAGGED, ToolPlan, taught_format
from tgi_router.http.errors import InvalidInput, TemplateFailed
from tgi_router.inputs.validation import require
from tgi_router.service import Service

_RESERVED_VARIABLES = ("messages", "tools")


def render_conversation(service: Service, body: ChatRequest, plan: ToolPlan | None) -> Prompt:
    require(body.messages, "`messages` cannot be empty")
    variables = body.chat_template_kwargs or {}
    for name in _RESERVED_VARIABLES:
        require(name not in variables, f"`chat_template_kwargs` cannot set `{name}`")
    chat = service.chat
    source = "".join(chat.templates.values())
    messages = [_write_message(chat, message, source) for message in body.messages]
    tools = [_write_tool(tool) for tool in body.tools or [] if plan and tool.function.name in plan.schemas]
    explains_tools = taught_format(chat) is not None
    results = [message["content"].strip() for message in messages if message["role"] == "tool"]
    instruction = chat.quote(body.tool_prompt, keep_tags=True)
    if plan and (note := instruction if explains_tools else _explain(chat.quote(tools), plan, instruction)):
        asker = next((message for message in reversed(messages) if message["role"] == "user"), messages[0])
        asker["content"] = Quoted(f"{note}\n\n{chat.quote(asker['content'])}")

    def render(turns: list[dict[str, Any]]) -> Prompt:
        try:
            return chat.render(turns, tools if tools and explains_tools else None, **variables)
        except TemplateError as error:
            raise TemplateFailed(str(error)) from None

    if not results or "tool_calls" in source:
        return render(messages)
    # A template that has never heard of tools may print their role, drop it or refuse it.
    with contextlib.suppress(TemplateFailed):
        if results[-1] in (prompt := render(messages)).text:
            return prompt
    return render(_results_as_user_turns(chat, messages))


def _results_as_user_turns(chat: Chat, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    turns = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            blocks = [f"<tool_response>\n{chat.quote(message['content'])}\n</tool_response>" for message in run]
            turns.append({"role": "user", "content": Quoted("\n".join(blocks))})
        else:
            turns += run
    return turns


def _write_message(chat: Chat, message: Message, source: str) -> dict[str, Any]:
    role, content = message.role, message.content or ""
    if role == "developer" and role not in source:
        role = "system"
    text = content if isinstance(content, str) else "".join(map(_read_part, content))
    written = {name: value for name, value in (message.model_extra or {}).items() if value is not None}
    written |= {"role": role, "content": text}
    calls = [_write_call(call) for call in message.tool_calls or []]
    if calls and "tool_calls" in source:
        written["tool_calls"] = calls
    elif calls:  # as the model was told to write them
        lines = [TAGGED.write(call["function"]["name"], call["function"]["arguments"]) for call in chat.quote(calls)]
        written["content"] = Quoted("\n".join([chat.quote(text, role == "assistant"), *lines] if text else lines))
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
        optional = (
            "Most requests need no tool: answer those directly. Call a tool when it has the information asked for."
        )
        instruction = f"A call looks like this:\n{example}\n{'Reply with a call.' if plan.required else optional}"
    return f"You have these tools:\n{listing}\n{instruction}"
