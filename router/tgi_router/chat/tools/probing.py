"""Learning how a chat template treats tools, by rendering made-up calls and seeing where their parts land."""

import contextlib
import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from tgi_backends.text.chat import NULL, Chat, TemplateError
from tgi_router.chat.reasoning.formats import find_markers
from tgi_router.chat.tools.formats import (
    ID,
    NAME,
    NUMBER,
    TAG,
    TAGGED,
    CallFormat,
    Frame,
    Keyed,
    format_by_sign,
    tag_of,
    with_variants,
)
from tgi_router.chat.tools.markup import Markup

IdStyle = Literal["any", "short", "named"]  # "short" is nine letters and digits, and "named" is functions.NAME:NUMBER

_QUESTION, _ANSWER, _DESCRIPTION = "ProbeQuestion", "ProbeAnswer", "ProbeDescription"
_NAMES, _KEYS, _VALUE, _INTEGER = ("probe_first", "probe_second"), ("key_a", "key_b"), "ProbeValue", 73915
_ID = "ProbeCall"
_ARGUMENTS = {_KEYS[0]: _VALUE}
_SCHEMA = {"type": "object", "properties": {key: {"type": "string", "description": "A key"} for key in _KEYS}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _SCHEMA}}
    for name in _NAMES
]
_EMPTY_THINKING = re.compile(r"\A\s*<think>\s*</think>\s*")


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools, and what it needs from a conversation that has calls."""

    format: CallFormat
    markup: Markup
    lists_tools: bool = False
    writes_calls: bool = False
    ids: IdStyle = "any"
    null_content: bool = False  # a message with calls must have null content
    arguments_as_text: bool = False
    one_call_a_turn: bool = False
    whole_tools: bool = False  # a tool must have a description and parameters
    described_arguments: bool = False  # so must each of its arguments have a description


@lru_cache(maxsize=8)
def tool_support(chat: Chat) -> ToolSupport:
    source = chat.templates.get("tool_use", chat.source) or ""
    if not re.search(r"\btools\b|tool_calls", source):
        return ToolSupport(TAGGED, _markup(chat, TAGGED))
    prober = _Prober(chat)
    learned = prober.learn()
    lists_tools = _DESCRIPTION in prober.render([])
    signed = format_by_sign(source) if lists_tools else None
    if signed and (not learned or (signed is TAGGED and not tag_of(learned.openings[0]))):
        learned = signed
    writes_calls = _VALUE in prober.with_calls(_ARGUMENTS, 1) or bool(prober.turn(_ARGUMENTS))
    bare = {"name": _NAMES[0]}
    undescribed = bare | {"description": "", "parameters": {"properties": {_KEYS[0]: {"type": "string"}}}}
    call_format = with_variants(learned or TAGGED, chat.tokenizer.vocabulary.encoder.added.values())
    return ToolSupport(
        call_format,
        _markup(chat, call_format),
        lists_tools=lists_tools and learned is not None,  # or the template would explain a format that we cannot read
        writes_calls=writes_calls,
        ids=prober.ids,
        null_content=prober.content is NULL,
        arguments_as_text=prober.as_text,
        one_call_a_turn=bool(prober.turn(_ARGUMENTS)) and _NAMES[1] not in prober.turn(_ARGUMENTS, 2),
        whole_tools=not prober.render([], [{"type": "function", "function": bare}]),
        described_arguments=not prober.render([], [{"type": "function", "function": undescribed}]),
    )


def _markup(chat: Chat, call_format: CallFormat) -> Markup:
    return Markup(chat.tokenizer, call_format.texts(), find_markers(chat, chat.tokenizer).stand_ins)


class _Prober:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._ends = [chat.tokenizer.token_bytes(token).decode(errors="replace") for token in chat.tokenizer.eos_ids]
        self._prompt = self.render([]).rpartition(_QUESTION)[2]
        self._answer = self.render([{"role": "assistant", "content": _ANSWER}]).rpartition(_QUESTION)[2]
        self.ids: IdStyle = "short"
        self.content: Any = ""
        self.as_text = False

    def render(self, replies: list[dict[str, Any]], tools: list[Any] = _TOOLS) -> str:
        """Empty if the template refuses."""
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        try:
            return self._chat.render(
                messages, tools, add_generation_prompt=not replies, continue_final_message=False
            ).text
        except TemplateError:
            return ""

    def with_calls(self, arguments: Any, count: int) -> str:
        """All that follows the question, if these calls answer it."""
        calls = [
            {
                "id": {"short": _ID, "any": f"call_{_ID}_{number}", "named": f"functions.{name}:{number}"}[self.ids],
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments) if self.as_text else arguments},
            }
            for number, name in enumerate(_NAMES[:count])
        ]
        text = self.render([{"role": "assistant", "content": self.content, "tool_calls": calls}])
        return text.rpartition(_QUESTION)[2]

    def turn(self, arguments: Any, count: int = 1) -> str:
        """What a model would write to make these calls, or nothing if the template does not write them."""
        text = self.with_calls(arguments, count)
        start = max(_shared_start(text, self._prompt), _shared_start(text, self._answer))
        text = text[start : len(text) - _shared_end(text, self._answer)]
        return _EMPTY_THINKING.sub("", text) if _NAMES[0] in text else ""

    def learn(self) -> CallFormat | None:
        """First finds the kind of message that the template wants, and keeps to it."""
        for self.ids, self.as_text in (("short", False), ("short", True), ("named", False), ("named", True)):
            self.content = NULL
            null = self.turn(_ARGUMENTS) and self.with_calls(_ARGUMENTS, 1)
            self.content = ""
            empty = self.turn(_ARGUMENTS) and self.with_calls(_ARGUMENTS, 1)
            # DeepSeek's templates take a message whose content is a string for an answer, alone or after the calls.
            if null and (not empty or len(TAG.findall(null)) < len(TAG.findall(empty))):
                self.content = NULL
            if (empty or null) and repr(_ARGUMENTS) not in (empty or null):
                break
        else:
            self.ids, self.as_text = "any", False
            return None
        try:
            learned = self._format()
        except ValueError:  # a part of a call is missing, or is not where any format has it
            learned = None
        if self.ids == "named" and not (learned and TAG.search(learned.openings[0])):
            self.ids, learned = "any", None  # it prints ids, and no names
        if learned and f"functions.{NAME}:{NUMBER}" in learned.openings[0] + NAME + learned.middles[0]:
            self.ids = "named"
        elif self.ids == "short":
            self.ids = "any"
            self.ids = "any" if self.turn(_ARGUMENTS) else "short"
        return learned

    def _format(self) -> CallFormat:
        opening, rest = _split(self.turn(_ARGUMENTS), _NAMES[0])
        if arguments := _json_in(rest):
            keyed, (middle, closing) = None, _split(rest, arguments)
        else:
            keyed, middle, closing = self._keyed()
            arguments = rest[len(middle) : len(rest) - len(closing)]
        betweens = []
        with contextlib.suppress(ValueError):  # it writes one call a turn
            betweens.append(_split(_split(self.turn(_ARGUMENTS, 2), arguments)[1], _NAMES[1])[0])
        if any(end in between for between in betweens for end in self._ends):
            betweens = []
        closing = self._until_end(closing)
        if not opening.strip() or _KEYS[0] in opening or _NAMES[0] in closing or (keyed and not closing):
            raise ValueError
        learned = CallFormat((opening,), (middle,), tuple(betweens), (closing,)).converted(_with_placeholders)
        return replace(learned, keyed=keyed, indented=not keyed and "\n" in arguments)

    def _keyed(self) -> tuple[Keyed, str, str]:
        """Also the texts before and after the arguments, which are what a call without any is made of."""

        def after_name(arguments: dict[str, Any]) -> str:
            return _split(self.turn(arguments), _NAMES[0])[1]

        empty, one = after_name({}), after_name(_ARGUMENTS)
        length = min(_shared_start(empty, one), _shared_start(one, empty))
        middle, closing = empty[:length], empty[length:]

        def members(arguments: dict[str, Any]) -> str:
            text = after_name(arguments)
            if not text.startswith(middle) or not text.endswith(closing):
                raise ValueError
            return text[length : len(text) - len(closing)]

        member = members(_ARGUMENTS)
        before_key, framed = _split(member, _KEYS[0])
        string = Frame(*_split(framed, _VALUE))
        other = Frame(*_split(_split(members({_KEYS[0]: _INTEGER}), _KEYS[0])[1], str(_INTEGER)))
        separator = _split(members(dict.fromkeys(_KEYS, _VALUE))[len(member) :], before_key + _KEYS[1])[0]
        nested = re.search(rf"\{{{_KEYS[1]}:(.+){_VALUE}\1\}}", members({_KEYS[0]: {_KEYS[1]: _VALUE}}))
        if not other.before or not string.after.strip() or not (separator or before_key):
            raise ValueError
        is_json = string == Frame(other.before + '"', '"' + other.after)
        keyed = Keyed(before_key, None if is_json else string, other, separator, nested[1] if nested else "")
        return keyed, middle, closing

    def _until_end(self, text: str) -> str:
        return text[: min((text.index(end) for end in self._ends if end and end in text), default=len(text))]


def _split(text: str, part: str) -> tuple[str, str]:
    before, after = text.split(part, 1)
    return before, after


def _json_in(text: str) -> str:
    found = re.search(rf'\{{\s*"{_KEYS[0]}":\s*"{_VALUE}"\s*\}}', text)
    return found[0] if found else ""


def _with_placeholders(text: str) -> str:
    text = text.replace(_NAMES[0], NAME).replace(_ID, ID)
    return re.sub(rf"({TAG.pattern})|(?<![A-Za-z0-9])[0-2](?![A-Za-z0-9])", lambda found: found[1] or NUMBER, text)


def _shared(text: str, other: str) -> int:
    differences = (place for place, pair in enumerate(zip(text, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(text), len(other)))


def _shared_start(text: str, other: str) -> int:
    """How long a start the texts share, without part of a tag."""
    length = _shared(text, other)
    return next((tag.start() for tag in TAG.finditer(text) if tag.start() < length < tag.end()), length)


def _shared_end(text: str, other: str) -> int:
    start = len(text) - _shared(text[::-1], other[::-1])
    return len(text) - next((tag.end() for tag in TAG.finditer(text) if tag.start() < start < tag.end()), start)
