"""Lark rules that hold a call's arguments to their schema, in any order and in the format's own syntax."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from tgi_backends.text.schema import Node, Unwritable
from tgi_backends.text.schema_rules import schema_rules
from tgi_router.chat.tools.formats import CallFormat, Frame, quote
from tgi_router.chat.tools.markup import Markup, literal, split_first, split_last
from tgi_router.chat.tools.raw_strings import ANY_TEXT, raw_string
from tgi_router.chat.tools.schemas import Budget, alternatives, loosened, outline

ArgumentTypes = dict[str | None, list[Node]]  # each argument's alternatives by its key, and under None any other's
Member = Callable[[str | None, list[str], Any], str]  # a key or else the keys that it is not, and its schema: a rule

_JSON_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # no \u escapes, which could spell a listed key a second way
_BARE_KEY = r"[^\x00-\x20\x22<>:=,(){}\[\]][^\x00-\x1f\x22<>:=,(){}\[\]]*"
_INDENT = r"(\n {0,64})?"
# An object's rules carry a 64-bit parameter: a bit for each member that has been written, and then their count.
_BITS, _COUNT, _HIGHEST_COUNT = 56, "[56:64]", 255
_MOST_WRITTEN = 400_000  # characters


class ArgumentRules:
    """Collects the rules of all of a request's tools. Its methods give "" for a schema that nothing satisfies."""

    def __init__(self, call_format: CallFormat, markup: Markup) -> None:
        """`call_format` is the spoken one."""
        self.rules: list[str] = []
        self._keyed = call_format.keyed
        self._quote = self._keyed.quote if self._keyed else ""
        self._markup = markup
        self._indent = _INDENT if call_format.indented else ""
        self._comma = f"/,( |{self._indent})/" if self._indent else "/, ?/"
        self._budget = self._whole_budget = Budget()
        self._outline_budget = Budget()  # what is left once the other is spent
        self._names: dict[str, str] = {}  # by their bodies, so that tools share rules
        self._count = self._written = 0
        self._root: Node = {}
        self._known: dict[str, str] = {}  # the rules of the root's subschemas
        self._types: ArgumentTypes = {}

    def add_tool(self, schema: Node) -> tuple[str, ArgumentTypes]:
        """The rule for a tool's arguments, and for a keyed format their types. Raises ValueError."""
        self._budget = self._whole_budget
        schema = loosened(schema, self._budget)
        before = len(self.rules), dict(self._names), self._written
        try:
            return self._arguments(schema)
        except (Unwritable, RecursionError):
            del self.rules[before[0] :]
            self._names, self._written = before[1:]
        if not self._keyed:  # llguidance's own rules keep the members in the schema's order
            return self.add_json(schema), {}
        self._budget = self._outline_budget
        try:
            return self._arguments(outline(schema))
        except Unwritable as error:
            raise ValueError(f"its arguments cannot be followed {error}. Simplify it") from None

    def add_json(self, schema: Node) -> str:
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = self._new_name()
            is_plain = schema.keys() == {"type"} and schema["type"] not in ("object", "array")
            self.rules.append(f"{name}: %json {key}" if is_plain else schema_rules(name, schema))
        return self._names[key]

    def _arguments(self, schema: Node) -> tuple[str, ArgumentTypes]:
        self._root, self._known, self._types = schema, {}, {}
        if keyed := self._keyed:
            separator = self._markup.lark(keyed.separator)
            nodes = alternatives(schema, schema, self._budget)
            rule = self._add(*(self._members(node, self._argument, separator) for node in nodes))
        else:
            rule = self._value(schema)
        if not rule:
            raise ValueError("nothing satisfies the schema")
        return rule, self._types

    def _new_name(self) -> str:
        self._count += 1
        return f"arg{self._count}"

    def _define(self, name: str, body: str) -> None:
        self._written += len(name) + len(body)
        if self._written > _MOST_WRITTEN:
            raise Unwritable("in so large a schema")
        self.rules.append(f"{name}: {body}")

    def _add(self, *choices: str, terminal: bool = False) -> str:
        body = " | ".join(filter(None, choices))
        if not body or body.isalnum():
            return body
        if (key := f"{terminal} {body}") not in self._names:
            self._names[key] = self._new_name().upper() if terminal else self._new_name()
            self._define(self._names[key], body)
        return self._names[key]

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)
        self._budget.read(len(key))
        if key not in self._known:
            nodes = alternatives(self._root, schema, self._budget)
            if not any(node["type"] in ("object", "array") for node in nodes):
                return self._add(*map(self._typed, nodes))
            name = self._known[key] = self._new_name()  # before it is written, since it may refer to itself
            if not (body := self._add(*map(self._typed, nodes))):
                raise Unwritable("where nothing satisfies an object or an array")
            self._define(name, body)
        return self._known[key]

    def _typed(self, node: Node, is_argument: bool = False) -> str:
        kind = node["type"]
        if kind == "object":
            members = self._members(node, self._member, self._comma)
            return members and self._enclosed("{", members, "}")
        if kind == "array":
            return self._array(node)
        if kind == "string" and self._quote:
            return self._raw(node, Frame(self._quote, self._quote))
        if kind in ("boolean", "null") and (is_argument or self._quote):  # templates print these as Python does
            values = node.get("enum", [True, False] if kind == "boolean" else [None])
            return self._add(*(literal(write(value)) for value in values for write in (quote, str)))
        return self.add_json(node)

    def _enclosed(self, opening: str, inside: str, closing: str) -> str:
        if self._indent:
            return rf"/\{opening}{self._indent}/ {inside} /{self._indent}\{closing}/"
        return f'"{opening}" {inside} "{closing}"'

    def _array(self, node: Node) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        item = self._value(node.get("items", True))
        rules = [self._value(schema) for schema in node.get("prefixItems", [])] or [item]
        if "" in rules or not item:
            rules = rules[: [*rules, ""].index("")]
            most = len(rules) if most is None else min(most, len(rules))
        rules = rules[:most]
        if most is not None and least > most:
            return ""
        rest = self._repeat(f"{self._comma} {item}", len(rules), least, most)
        for place in reversed(range(len(rules))):
            rest = self._add(f"({self._comma if place else ''} {rules[place]} {rest}){'' if place < least else '?'}")
        return self._enclosed("[", rest, "]")

    @staticmethod
    def _repeat(body: str, done: int, least: int, most: int | None) -> str:
        return "" if most == done else f"({body}){{{max(least - done, 0)},{'' if most is None else most - done}}}"

    def _members(self, node: Node, member: Member, separator: str) -> str:
        """An object's members in any order, each at most once, in rules that grow only with their number."""
        if "patternProperties" in node:
            raise Unwritable("under `patternProperties`")
        others, needed = node.get("additionalProperties", True), dict.fromkeys(node.get("required", []))
        properties = dict.fromkeys(needed, others) | node.get("properties", {})
        least, most = node.get("minProperties", 0), node.get("maxProperties")
        rules = {key: member(key, [], schema) for key, schema in properties.items()}
        required = [rules.pop(key) for key in needed]
        optional = list(filter(None, rules.values()))
        listed = len(required) + len(optional)
        extra = member(None, list(properties), others) if most is None or not listed else ""
        if "" in required or (not extra and least > listed) or (most is not None and most < max(least, len(required))):
            return ""
        if not listed:
            more = self._repeat(f"{separator} {extra}", 1, least, most)
            return self._add(f"({extra} {more}){'' if least else '?'}") if extra and most != 0 else '""'
        if least > _HIGHEST_COUNT or (listed > _BITS and (least or most is not None)):
            raise Unwritable("with so many properties to count")

        # Members beyond the bits: required ones come first and in order, and optional ones can be repeated.
        first, required = required[:-_BITS], required[-_BITS:]
        tracked, untracked = (required + optional)[:_BITS], [*(required + optional)[_BITS:], extra]
        rest, pick = self._new_name(), self._new_name()
        picks = [f"{rule} {rest}::_" for rule in untracked if rule]
        highest = len(tracked) + bool(first) if most is None else min(most, listed)
        room = "" if picks else f"lt({_COUNT}, {highest})"  # or a separator could come with nothing to follow it
        for bit, rule in enumerate(tracked):
            is_free = f"bit_clear({bit})"
            if most is not None and most < listed and bit >= len(required):  # leave room for the required ones
                is_free = f"and({is_free}, bit_count_lt([{len(required)}:{_BITS}], {most - len(required)}))"
            picks.append(f"{rule} {rest}::set_bit({bit}) %if {is_free}")
        is_whole = _all(f"ge({_COUNT}, {least})", f"is_ones([0:{len(required)}])" if required else "")
        choices = [
            f'"" %if {is_whole}',
            f"{pick}::incr({_COUNT}) %if {_all('is_zeros(_)', room)}",
            f"{separator} {pick}::incr({_COUNT}) %if {_all('ne(_, 0)', room)}",
        ]
        self._define(f"{rest}::_", "\n | ".join(choices))
        self._define(f"{pick}::_", "\n | ".join(picks))
        return self._add(f"{f' {separator} '.join(first)} {rest}::{hex(bool(first) << _BITS)}")

    def _member(self, key: str | None, listed: list[str], schema: Any) -> str:
        """Of an object that is a value."""

        def spelt(name: str) -> str:
            return name if self._quote and re.fullmatch(_BARE_KEY, name) else quote(name)

        if not (value := self._value(schema)):
            return ""
        if key is None:
            name = self._add(_but(f"/{_BARE_KEY}/" if self._quote else _JSON_KEY, map(spelt, listed)), terminal=True)
        else:
            name = literal(spelt(key))
        return f"{name} /: ?/ {value}"

    def _argument(self, key: str | None, listed: list[str], schema: Any) -> str:
        """Of a keyed format's call."""
        keyed, lark = self._keyed, self._markup.lark
        assert keyed
        nodes = alternatives(self._root, schema, self._budget)
        self._types.setdefault(key, []).extend(nodes)

        def framed(before: str, value: str) -> str:
            if key is not None:
                return f"{lark(keyed.before_key, key, before)} {value}"
            # A key and the text around it are one lexeme, as those of the listed keys are.
            (lead, start), (end, trail) = split_last(keyed.before_key), split_first(before)
            name = self._add(f"{literal(start)} ({_but(f'/{_BARE_KEY}/', listed)}) {literal(end)}", terminal=True)
            return f"{lark(lead)} {name} {lark(trail)} {value}"

        choices = []
        barred = opening_brackets(nodes) if keyed.string == keyed.other else ""
        key_size = sum(map(len, listed)) if key is None else len(key)
        for node in nodes:
            self._budget.read(key_size)  # each alternative repeats the key
            if node["type"] == "string" and keyed.string:
                frame, value = keyed.string, self._raw(node, Frame("", keyed.string.after), barred)
            else:
                frame, value = keyed.other, self._add(self._typed(node, is_argument=True))
                value = value and f"{value} {lark(frame.after)}"
            choices.append(value and framed(frame.before, value))
        return self._add(*choices)

    def _raw(self, node: Node, frame: Frame, barred: str = "") -> str:
        """A string that is not escaped, which ends where `frame.after` first comes."""
        text, rest = split_first(frame.after)
        conditions = raw_string(node, self._budget)
        if not rest:
            conditions.append(f"~({ANY_TEXT} {literal(text.rstrip())} {ANY_TEXT})")
        if barred:
            conditions.append(f"~(/[{re.escape(barred)}]/ {ANY_TEXT})")
        string = self._add(f"({' & '.join(conditions)}) {literal(text)}", terminal=True)
        return f"{self._markup.lark(frame.before)} {string} {self._markup.lark(rest)}"


def opening_brackets(nodes: list[Node]) -> str:
    """Where strings have no quotes, one that starts with these would escape the schema of an object or an array."""
    return "".join({"object": "{", "array": "["}.get(node["type"], "") for node in nodes if len(node) > 1)


def _all(first: str, second: str) -> str:
    return f"and({first}, {second})" if second else first


def _but(regex: str, texts: Iterable[str]) -> str:
    excluded = " | ".join(map(literal, texts))
    return f"{regex} & ~({excluded})" if excluded else regex
