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
from tgi_router.chat.conversation import Conversation, Tool
from tgi_router.chat.events import CallArguments, CallStart, Event, Text
from tgi_router.http.errors import ToolError
from tgi_router.outputs.markers import find_first, safe_length

_ID_LENGTH = 9  # letters and digits, which Mistral's templates insist on


@dataclass(frozen=True)
class CallFormat:
    """How a model writes a call: an optional tag, then JSON with the tool's name and its arguments."""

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


# Qwen's and Hermes' format, which we also ask for when a template has none.
TAGGED = CallFormat("<tool_call>", "arguments", "}\n</tool_call>")
BARE = CallFormat("", "parameters", "}")  # Llama 3's


def format_of_template(chat: Chat) -> CallFormat | None:
    """The format that a chat template itself explains to the model, if it is one of ours."""
    template = chat.templates.get("tool_use", chat.source)
    if not template or not re.search(r"\btools\b", template):
        return None
    if TAGGED.tag in template and "<function=" not in template:
        return TAGGED
    return BARE if '"parameters": ' in template else None


@dataclass(frozen=True)
class ToolPlan:
    """What one reply may call, and how."""

    format: CallFormat
    schemas: dict[str, dict[str, Any]]  # of the tools that may be called
    required: bool  # a plain answer is not allowed
    several: bool  # it may make more than one call
    answer: Grammar | None  # what a plain answer must look like

    @property
    def calls_only_at_start(self) -> bool:
        return not self.format.tag or self.answer is not None

    def grammar(self) -> Grammar:
        """In llguidance's Lark syntax."""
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


def plan_tools(chat: Chat, conversation: Conversation) -> ToolPlan | None:
    """None if the model may call nothing."""
    schemas = {tool.name: _read_schema(tool) for tool in conversation.tools}
    if len(schemas) < len(conversation.tools):
        raise ToolError("two tools have the same name")
    mode, names, several = conversation.tool_choice
    if mode == "none" or (mode == "auto" and names is None and not schemas):
        return None
    names = list(schemas) if names is None else names
    if not names:
        raise ToolError("`tool_choice` needs at least one tool")
    for name in names:
        if name not in schemas:
            raise ToolError(f"Tool with name {name[:200]} not found")
    answer = conversation.answer_grammar
    if answer and answer.kind != "json":
        raise ToolError("a regex `response_format` cannot be combined with tools")
    allowed = {name: schemas[name] for name in names}
    return ToolPlan(format_of_template(chat) or TAGGED, allowed, mode == "required", several, answer)


def _read_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.parameters or {"properties": {}}
    if schema.get("type", "object") != "object":
        raise ToolError(f"the parameters of {tool.name[:200]} must be a schema of type `object`")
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
        self._held = ""  # text that may be the start of a call
        self._plain = False  # no call can come any more
        self._depth = 0  # of braces, in a call's arguments
        self._in_arguments = self._in_string = self._escaped = False
        self.calls = 0

    def push(self, text: str, last: bool) -> list[Event]:
        text, self._held = self._held + text, ""
        events: list[Event] = []
        while text:
            if self._plain:
                return [Text(text)]
            if self._in_arguments:
                length = self._scan_arguments(text)
                events.append(CallArguments(self.calls - 1, text[:length]))
                text = text[length:]
                continue
            found = find_first(text, self._names)
            start = found[0] if found else len(text) if last else safe_length(text, self._names)
            if start and not self.calls and not self._required:  # what stands between calls is only their framing
                if self._only_at_start:
                    self._plain = True
                    continue
                events.append(Text(text[:start]))
            if not found:
                self._held = text[start:]
                break
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
            events.append(CallStart(self.calls, call_id, self._names[found[1]]))
            self.calls += 1
            self._in_arguments = True
            text = text[start + len(found[1]) :]
        return events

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
