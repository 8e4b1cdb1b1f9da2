"""OpenAI's older way to call tools: `functions`, `function_call` and the `function` role. It makes one call a turn."""

from tgi_router.api.openai import requests as wire
from tgi_router.inputs.validation import require


def as_tools(body: wire.ChatRequest) -> wire.ChatRequest:
    """The same request in today's shape."""
    require(not (body.functions and body.tools), "give `tools` or the older `functions`, not both")
    changes: dict[str, object] = {"messages": _with_call_ids(body.messages)}
    if body.functions:
        changes |= {"tools": [wire.Tool(function=one) for one in body.functions], "parallel_tool_calls": False}
    if (choice := body.function_call) and not body.tool_choice:
        changes["tool_choice"] = choice if isinstance(choice, str) else wire.NamedTool(function=choice)
    return body.model_copy(update=changes)


def _with_call_ids(messages: list[wire.Message]) -> list[wire.Message]:
    """Templates match a result to its call by an id. Mistral's want nine letters or digits."""
    converted, call_id = [], "call00000"
    for position, message in enumerate(messages):
        changes: dict[str, object] = {}
        if message.function_call and not message.tool_calls:
            call_id = f"call{position:05}"
            call = wire.PastToolCall.model_validate({"id": call_id, "function": message.function_call})
            changes = {"tool_calls": [call]}
        elif message.role == "function":
            changes = {"role": "tool", "tool_call_id": call_id}
        converted.append(message.model_copy(update=changes) if changes else message)
    return converted
