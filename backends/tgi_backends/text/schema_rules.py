"""A JSON schema as Lark rules.

llguidance compiles a schema itself, but rounds its numbers. So the objects and arrays on the way to a big integer are
written out here, and all beside that way is left to llguidance.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tgi_backends.text import numbers
from tgi_backends.text.schema import narrow_schema, subschemas

_OPTIONS = {
    # With free white space, a model can go on for ever without saying anything.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # As in TGI, oneOf counts as anyOf, and keywords that a grammar cannot express are passed over.
    "coerce_one_of": True,
    "lenient": True,
}
_COMMA, _COLON = "/, ?/", "/: ?/"
_DEFINITIONS = ("$defs", "definitions", "$functions")
_CHOICES = ("$ref", "allOf", "anyOf", "oneOf")
_UNWRITTEN = ("patternProperties", "minProperties", "maxProperties", "multipleOf")
_SHAPES = ("properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_MOST_CHARACTERS = 400_000


def schema_rules(name: str, schema: dict[str, Any]) -> str:
    """Rules whose names start with `name`, which is the whole schema's. Raises ValueError."""
    schema = copy.deepcopy(schema)
    narrow_schema(schema)
    nodes = list(subschemas(schema))
    has_big_value = any(map(_has_big_value, nodes))
    if has_big_value or any(map(numbers.has_big_bound, nodes)):
        try:
            return _Writer(name, schema, has_big_value).write()
        except ValueError as error:
            if has_big_value:  # tighter bounds still give a valid answer, but a rounded value does not
                raise ValueError(f"an integer beyond 2^53 cannot be kept exact {error}. Make it a string") from None
    return f"{name}: {_left_to_llguidance(schema)}"


def _has_big_value(node: dict[str, Any]) -> bool:
    return numbers.holds_big_integer([node.get("const"), node.get("enum")])


def _left_to_llguidance(schema: dict[str, Any]) -> str:
    schema = copy.deepcopy(schema)
    for node in subschemas(schema):
        numbers.tighten_bounds(node)
    return "%json " + _quote({"x-guidance": _OPTIONS} | schema)


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{_literal(key)} {_COLON} {_literal(entry)}" for key, entry in value.items())
        return f'"{{" {f" {_COMMA} ".join(members)} "}}"'
    if isinstance(value, list):
        return f'"[" {f" {_COMMA} ".join(map(_literal, value))} "]"'
    return json.dumps(_quote(value), ensure_ascii=False).replace("\x7f", "\\u007f")


class _Writer:
    def __init__(self, name: str, root: dict[str, Any], may_close_objects: bool) -> None:
        self._name = name
        self._root = root
        self._may_close_objects = may_close_objects
        self._rules: list[str] = []
        self._references: dict[str, str] = {}
        self._characters = 0

    def write(self) -> str:
        whole = self._rule(self._root)
        return "\n".join([f"{self._name}: {whole}", *self._rules])

    def _add(self, body: str) -> str:
        self._characters += len(body) + len(self._name)
        if self._characters > _MOST_CHARACTERS:
            raise ValueError("in so large a schema")
        name = f"{self._name}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _rule(self, node: Any) -> str:
        if node is True:
            node = {}
        if not isinstance(node, dict):
            raise ValueError("beside a schema that is not an object")
        inside = list(subschemas({key: value for key, value in node.items() if key not in _DEFINITIONS}))
        if not any("$ref" in one or _has_big_value(one) or numbers.has_big_bound(one) for one in inside):
            return self._add(_left_to_llguidance(inside[0]))
        if not (choices := list(self._choices(node))):
            raise ValueError("in a schema that nothing satisfies")
        return self._add(" | ".join(choices))

    def _choices(self, node: dict[str, Any]) -> Iterator[str]:
        given = node.get("type", [*_TYPES.values(), "null"])
        types = given if isinstance(given, list) else [given]
        if "const" in node or isinstance(node.get("enum"), list):
            low, high = numbers.integer_range(node)
            for value in [node["const"]] if "const" in node else node["enum"]:
                kind = _TYPES.get(type(value), "null")
                if kind == "integer" and not low <= value <= high:
                    continue
                if kind in types or (kind == "integer" and "number" in types):
                    yield _literal(value)
        elif unwritten := [key for key in _UNWRITTEN if key in node]:
            raise ValueError(f"under `{unwritten[0]}`")
        elif keys := [key for key in _CHOICES if key in node]:
            yield from self._branches(node, keys)
        else:
            for kind in types:
                if kind in ("integer", "number"):
                    yield from self._numbers(node, kind)
                elif kind in ("object", "array"):
                    yield self._object(node) if kind == "object" else self._array(node)
                else:
                    own = {key: node[key] for key in ("minLength", "maxLength", "pattern", "format") if key in node}
                    yield self._rule({"type": kind, **own})

    def _branches(self, node: dict[str, Any], keys: list[str]) -> Iterator[str]:
        key, branches = keys[0], node[keys[0]]
        if beside := keys[1:] + [other for other in _SHAPES + numbers.LOWER + numbers.UPPER if other in node]:
            raise ValueError(f"where `{key}` stands beside `{beside[0]}`")
        if key == "$ref":
            yield self._reference(str(branches))
        elif not isinstance(branches, list) or (key == "allOf" and len(branches) > 1):
            raise ValueError(f"under this `{key}`")
        else:
            shared = {"type": node["type"]} if "type" in node else {}
            yield from (self._rule(shared | branch if isinstance(branch, dict) else branch) for branch in branches)

    def _reference(self, pointer: str) -> str:
        if pointer not in self._references:
            name = self._references[pointer] = f"{self._name}_ref{len(self._references)}"
            start, *steps = unquote(pointer).split("/")
            target: Any = self._root if start == "#" else None
            for step in steps:
                entries = {str(place): one for place, one in enumerate(target)} if isinstance(target, list) else target
                target = entries.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(entries, dict) else None
            if target is None:
                raise ValueError(f"behind the reference {pointer[:100]}")
            self._rules.append(f"{name}: {self._rule(target)}")
        return self._references[pointer]

    def _numbers(self, node: dict[str, Any], kind: str) -> Iterator[str]:
        low, high = numbers.integer_range(node)
        if low <= numbers.EXACT and high >= -numbers.EXACT:
            bounds = {key: node[key] for key in numbers.LOWER + numbers.UPPER if numbers.is_number(node.get(key))}
            small = {key: bound for key, bound in bounds.items() if abs(bound) <= numbers.EXACT}
            yield self._rule({"type": kind, "minimum": -numbers.EXACT, "maximum": numbers.EXACT} | small)
        if patterns := "|".join(numbers.big_number_patterns(low, high, exponents=kind == "number")):
            yield f"/{patterns}/"

    def _object(self, node: dict[str, Any]) -> str:
        properties, required = node.get("properties", {}), node.get("required", [])
        others = node.get("additionalProperties", True)
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise ValueError("beside malformed `properties` or `required`")
        properties = properties | {str(key): others for key in required if str(key) not in properties}
        if others is not False and not properties:
            member = f"{self._rule({'type': 'string'})} {_COLON} {self._rule(others)}"
            return f'"{{" ({member} ({_COMMA} {member})*)? "}}"'
        if others is not False and not self._may_close_objects:
            raise ValueError("in an open object")
        # From the last member back: what may follow an earlier member, and what may come first.
        later = first = ""
        needed = set(map(str, required))
        for key, schema in reversed(properties.items()):
            member = self._add(f"{_literal(key)} {_COLON} {self._rule(schema)}")
            first = self._add(f"{member} {later}" if key in needed else f"{member} {later} | {first}")
            later = self._add(f"({_COMMA} {member}){'' if key in needed else '?'} {later}")
        return f'"{{" {first} "}}"'

    def _array(self, node: dict[str, Any]) -> str:
        prefix, items = node.get("prefixItems", []), node.get("items", True)
        least, most = node.get("minItems", 0), node.get("maxItems", 2**31)
        if not isinstance(prefix, list) or type(least) is not int or type(most) is not int or not 0 <= least <= most:
            raise ValueError("beside malformed limits of an array")
        most = min(most, len(prefix)) if items is False else most
        leading = (prefix or [items])[:most]
        rules = [self._rule(schema) for schema in leading]
        rest = ""
        if most > len(leading):
            item = self._rule(items) if prefix else rules[0]
            limit = most - len(leading) if most < 2**31 else ""
            rest = f"({_COMMA} {item}){{{max(least - len(leading), 0)},{limit}}}"
        for place in reversed(range(len(leading))):
            rest = self._add(f"({_COMMA if place else ''} {rules[place]} {rest}){'' if place < least else '?'}")
        return f'"[" {rest} "]"'
