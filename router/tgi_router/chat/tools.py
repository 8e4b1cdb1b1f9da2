"""Tool calls. A grammar holds the model to one way of writing them, so every call names a tool and fits its schema."""

import json
import re
import secrets
import string
from dataclasses import dataclass
from typing import Any

from tgi_backends.options.sampling import Grammar
from tgi_backends.text.chat import Chat
from tgi_backends.text.schema_rules import schema_rules
from tgi_router.api.openai.answers import ToolCallDelta
from tgi_router.api.openai.requests import AllowedToolsChoice, ChatRequest, FunctionDefinition, NamedTool
from tgi_router.http.errors import ToolError
from tgi_router.outputs.markers import find_first, safe_length

_ID_LENGTH = 9  # letters and digits, which Mistral's templates insist on


@dataclass(frozen=True)
class CallFormat:
    tag: str  # commits the model to a call. Without one, only the start of an answer can be a call
    arguments_key: str
    closing: str

    @property
    def beginning(self) -> str:
        """What every call starts with."""
        return self.tag or '{"name"'

    def opening(self, name: str) -> str:
        head = f'{{"name": {_quote(name)}, "{self.arguments_key}": '
        return f"{self.tag}\n{head}" if self.tag else head

    def write(self, name: str, arguments: Any) -> str:
        return self.opening(name) + _quote(arguments) + self.closing


TAGGED = CallFormat("<tool_call>", "arguments", "}\n</tool_call>")  # Qwen's and Hermes', and what others are taught
BARE = CallFormat("", "parameters", "}")  # Llama 3's


def taught_format(chat: Chat) -> CallFormat | None:
    """The format that a chat template itself explains to the model, if it is one of ours."""
    template = chat.templates.get("tool_use", chat.source)
    if not template or not re.search(r"\btools\b", template):
        return None
    if TAGGED.tag in template and "<function=" not in template:
        return TAGGED
    return BARE if '"parameters": ' in template else None


@dataclass(frozen=True)
class ToolPlan:
    format: CallFormat
    schemas: dict[str, dict[str, Any]]  # of the tools that may be called
    required: bool
    several: bool
    answer: Grammar | None  # what a plain answer must look like

    @property
    def calls_only_at_start(self) -> bool:
        return not self.format.tag or self.answer is not None

    def grammar(self) -> Grammar:
        tag = self.format.tag
        calls = [
            f"{_quote(self.format.opening(name).removeprefix(tag))} arguments_{index} {_quote(self.format.closing)}"
            for index, name in enumerate(self.schemas)
        ]
        rules = [_json_rules(f"arguments_{index}", schema) for index, schema in enumerate(self.schemas.values())]
        rules.append("call: " + " | ".join(calls))
        separator = _quote(f"\n{tag}")
        rules.append(f"calls: call ({separator} call)*" if self.several else "calls: call")
        at_once = f"{_quote(tag)} calls" if tag else "calls"
        if self.required:
            rules.append(f"start: {at_once}")
        elif self.answer:
            rules += [f"start: {at_once} | answer", _json_rules("answer", json.loads(self.answer.source))]
        elif tag:
            rules += ["start: TEXT | lead calls", "TEXT: /(?s:.*)/", f"lead[lazy]: TEXT {_quote(tag)}"]
        else:
            rules += ["start: TEXT | calls", r"TEXT: /(?s:.+)/ & ~/\{(?s:.*)/"]
        return Grammar("lark", "\n".join(rules))


def plan_tools(chat: Chat, body: ChatRequest) -> ToolPlan | None:
    """None if the model may call nothing."""
    schemas = {tool.function.name: _read_schema(tool.function) for tool in body.tools or []}
    if len(schemas) < len(body.tools or []):
        raise ToolError("two tools have the same name")
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not schemas):
        return None
    if isinstance(choice, AllowedToolsChoice):
        mode, names = str(choice.allowed_tools.mode), [tool.function.name for tool in choice.allowed_tools.tools]
    elif choice in ("auto", "required"):
        mode, names = str(choice), list(schemas)
    else:
        mode, names = "named", [choice.function.name if isinstance(choice, NamedTool) else choice]
    if not names:
        raise ToolError("`tool_choice` needs at least one tool")
    for name in names:
        if name not in schemas:
            raise ToolError(f"Tool with name {name[:200]} not found")
    answer = body.read_format()
    if answer and answer.kind != "json":
        raise ToolError("a regex `response_format` cannot be combined with tools")
    several = mode != "named" and body.parallel_tool_calls is not False
    allowed = {name: schemas[name] for name in names}
    return ToolPlan(taught_format(chat) or TAGGED, allowed, mode != "auto", several, answer)


def _read_schema(function: FunctionDefinition) -> dict[str, Any]:
    schema = function.parameters or function.arguments or {"properties": {}}
    if schema.get("type", "object") != "object":
        raise ToolError(f"the parameters of {function.name[:200]} must be a schema of type `object`")
    return {"type": "object", **schema}


def _json_rules(name: str, schema: dict[str, Any]) -> str:
    try:
        return schema_rules(name, schema)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"a schema is invalid: {error}") from None


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class CallParser:
    """Splits an answer, as it arrives, into plain text and calls."""

    def __init__(self, plan: ToolPlan) -> None:
        self._names = {plan.format.opening(name): name for name in plan.schemas}
        self._only_at_start = plan.calls_only_at_start
        self._required = plan.required
        self._held = ""
        self._plain = False  # no call can come any more
        self._depth = 0
        self._in_arguments = self._in_string = self._escaped = False
        self.calls = 0

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCallDelta]]:
        if self._plain:
            return text, []
        text, self._held = self._held + text, ""
        content = ""
        deltas: list[ToolCallDelta] = []
        while text:
            if self._in_arguments:
                length = self._scan_arguments(text)
                if not deltas:
                    deltas.append({"index": self.calls - 1, "function": {"arguments": ""}})
                deltas[-1]["function"]["arguments"] += text[:length]
                text = text[length:]
                continue
            found = find_first(text, self._names)
            start = found[0] if found else len(text) if last else safe_length(text, self._names)
            if not self.calls and not self._required:
                if self._only_at_start and start:
                    self._plain = True
                    return text, []
                content += text[:start]
            if not found:
                self._held = text[start:]
                break
            deltas.append(self._open_call(self._names[found[1]]))
            text = text[start + len(found[1]) :]
        return content, deltas

    def _open_call(self, name: str) -> ToolCallDelta:
        self.calls += 1
        self._in_arguments = True
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        return {"index": self.calls - 1, "id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the open JSON object."""
        for position, character in enumerate(text, start=1):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._in_arguments = False
                    return position
        return len(text)
