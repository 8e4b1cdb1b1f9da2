"""What one reply may call, and the grammar that holds it to that."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tgi_backends.options.sampling import Grammar
from tgi_backends.text.chat import Chat
from tgi_router.chat.conversation import Conversation, Tool
from tgi_router.chat.tools.argument_rules import ArgumentRules, ArgumentTypes
from tgi_router.chat.tools.formats import NAME, CallFormat, quote, tag_of
from tgi_router.chat.tools.heads import Heads
from tgi_router.chat.tools.markup import STAND_IN, Markup, literal, split_first
from tgi_router.chat.tools.probing import tool_support
from tgi_router.chat.tools.raw_strings import ANY_TEXT
from tgi_router.http.errors import ToolError
from tgi_router.inputs.grammars import check_length
from tgi_router.settings import MAX_TOOL_NAME_CHARACTERS


@dataclass(frozen=True)
class ToolPlan:
    format: CallFormat
    markup: Markup
    schemas: dict[str, dict[str, Any]]  # of the tools that may be called
    required: bool  # a plain answer is not allowed
    several: bool  # it may make more than one call
    answer: Grammar | None  # what a plain answer must look like

    @cached_property
    def spoken(self) -> CallFormat:
        """The format with stand-ins for its special tokens."""
        return self.format.converted(self.markup.spoken)

    @cached_property
    def tags(self) -> dict[str, str]:
        """For each spoken opening, what commits the model to it in the middle of a text, if anything can."""
        tags = {opening.lstrip(): "" if self.answer else tag_of(opening) for opening in self.format.openings}
        spoken = {self.markup.spoken(opening): self.markup.spoken(tag) for opening, tag in tags.items()}
        return {
            opening: opening[0] if tag and STAND_IN.match(opening) else split_first(tag)[0]
            for opening, tag in spoken.items()
        }

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.spoken, self.tags, self.schemas)

    def argument_types(self, name: str) -> ArgumentTypes:
        return self._compiled[1][name]

    def grammar(self) -> Grammar:
        """In llguidance's Lark syntax."""
        return self._compiled[0]

    @cached_property
    def _compiled(self) -> tuple[Grammar, dict[str, ArgumentTypes]]:
        check_length(quote(self.schemas))
        spoken, lark, arguments = self.spoken, self.markup.lark, ArgumentRules(self.spoken, self.markup)
        calls, types = [], {}
        try:
            for name, schema in self.schemas.items():
                rule, types[name] = arguments.add_tool(schema)
                name = spoken.spell(name)
                calls.append(f"{_either(lark('', name, one.replace(NAME, name)) for one in spoken.middles)} {rule}")
            answer = arguments.add_json(json.loads(self.answer.source)) if self.answer else ""
        except (ValueError, RecursionError) as error:
            raise ToolError(f"a schema is invalid: {error}") from None
        more = f"({_either(map(lark, spoken.betweens))} call)*" if self.several and spoken.betweens else ""
        rules = [f"call: {' | '.join(calls)}", f"calls: call {more} {_either(map(lark, spoken.closings))}"]
        if self.required or answer:
            openings = dict.fromkeys([*self.tags, *spoken.openings, *(f"\n{one}" for one in self.tags)])
            rules.append(f"start: {_either(map(lark, openings))} calls{answer and ' | '}{answer}")
        else:
            rules += self._text_or_calls()
        return Grammar("lark", "\n".join(rules + arguments.rules)), types

    def _text_or_calls(self) -> list[str]:
        starts, text = ["TEXT?"], "/(?s:.+)/"
        leads: dict[str, str] = {}
        for opening, tag in self.tags.items():
            if not tag:
                text += f" & ~({literal('{' if opening[0] == '{' else split_first(opening)[0])} {ANY_TEXT})"
                starts.append(f"{self.markup.lark(opening)} calls")
            elif STAND_IN.match(tag):
                starts.append(f"TEXT? {self.markup.lark(opening)} calls")
            else:  # a lazy lexeme wins, once it is complete, over the text that could go on
                lead = leads.setdefault(tag, f"lead{len(leads)}")
                starts.append(f"{lead} {self.markup.lark(opening.removeprefix(tag))} calls")
        lazy = [f"{lead}[lazy]: TEXT? {literal(tag)}" for tag, lead in leads.items()]
        return [f"start: {' | '.join(starts)}", f"TEXT: {text}", *lazy]


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choice or literal('') for choice in choices)})"


def plan_tools(chat: Chat, conversation: Conversation) -> ToolPlan | None:
    """None if the model may call nothing."""
    if (longest := max((len(tool.name) for tool in conversation.tools), default=0)) > MAX_TOOL_NAME_CHARACTERS:
        raise ToolError(f"a tool's name has up to {MAX_TOOL_NAME_CHARACTERS} characters. Given: {longest}")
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
    allowed, support = {name: schemas[name] for name in names}, tool_support(chat)
    return ToolPlan(support.format, support.markup, allowed, mode == "required", several, answer)


def _read_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.parameters or {"properties": {}}
    if schema.get("type", "object") != "object":
        raise ToolError(f"the parameters of {tool.name[:200]} must be a schema of type `object`")
    return {"type": "object", **schema}
