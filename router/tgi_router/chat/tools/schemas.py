"""A tool's schema: loosened until a grammar can follow it, and taken apart into alternatives of one type each."""

import copy
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from tgi_backends.text.numbers import LOWER, UPPER, is_number
from tgi_backends.text.schema import Node, Unwritable, constraints, merge, narrow_schema, resolve, subschemas
from tgi_backends.text.schema_rules import schema_rules

TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    float: "number",
    int: "integer",
    type(None): "null",
}
# For each type, the keywords that apply to it. Where they cannot be followed together, the first are given up first.
KEYWORDS = {
    "string": ("pattern", "format", "maxLength", "minLength"),
    "number": ("multipleOf", *UPPER, *LOWER),
    "integer": ("multipleOf", *UPPER, *LOWER),
    "array": ("prefixItems", "items", "minItems", "maxItems"),
    "object": ("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NO_BOUND = 1e300  # generators of schemas write the largest float to mean that there is none
_MOST_TRIALS, _LONGEST_TRIED = 512, 2048  # a longer grammar could crash llguidance, so the shard judges it
_MOST_READ = 4_000_000  # characters; a part of a schema counts again for each part that holds it


class Budget:
    """Bounds the work for all of a request's schemas."""

    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._read = 0

    def read(self, characters: int) -> None:
        self._read += characters + 50
        if self._read > _MOST_READ:
            raise Unwritable("in so large a schema")

    def compiles(self, grammar: str) -> bool:
        """True also where it is not tried."""
        if len(grammar) > _LONGEST_TRIED or (len(self._tried) >= _MOST_TRIALS and grammar not in self._tried):
            return True
        self._tried.add(grammar)
        return _compiles(grammar)


@lru_cache(maxsize=_MOST_TRIALS)
def _compiles(grammar: str) -> bool:
    return not LLMatcher.validate_grammar(grammar)


def loosened(schema: Node, budget: Budget) -> Node:
    """A copy without the keywords that no grammar can follow, since one of those would stop every tool."""
    schema = copy.deepcopy(schema)
    for node in subschemas(schema):
        if isinstance(node.get("items"), list):  # as drafts before 2020 write a tuple
            node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
        for key in [key for key, value in node.items() if _is_unusable(key, value)]:
            del node[key]
        patterns = node.get("patternProperties", {})
        if not all(_can_follow({"type": "string", "pattern": pattern}, budget) for pattern in patterns):
            del node["patternProperties"]
            node["additionalProperties"] = True
        for kind in ("string", "integer" if node.get("type") == "integer" else "number"):
            keys = [key for key in KEYWORDS[kind] if key in node]
            while keys and not _can_follow({"type": kind} | {key: node[key] for key in keys}, budget):
                del node[keys.pop(0)]
    narrow_schema(schema)
    return schema


def _is_unusable(key: str, value: Any) -> bool:
    if key == "type":
        return not all(kind in TYPES.values() for kind in (value if isinstance(value, list) and value else [value]))
    if key in LOWER + UPPER:
        return not is_number(value) or (value if key in UPPER else -value) >= _NO_BOUND
    if key in _COUNTS:
        return type(value) is not int or not 0 <= value < 2**31
    if key == "required":
        return not isinstance(value, list) or not all(isinstance(name, str) for name in value)
    expected = {"properties": dict, "patternProperties": dict, "enum": list, "pattern": str, "format": str}
    return not isinstance(value, expected.get(key, object))


def _can_follow(node: Node, budget: Budget) -> bool:
    try:
        return budget.compiles(schema_rules("start", node))
    except ValueError:
        return False


def outline(schema: Node) -> Node:
    """Only the names and types of the arguments, for a schema whose rules cannot be written."""
    properties = {
        name: {key: member[key] for key in ("type", "enum") if key in member} if isinstance(member, dict) else member
        for name, member in schema.get("properties", {}).items()
    }
    kept = {key: schema[key] for key in ("type", "required") if key in schema}
    return kept | {"properties": properties, "additionalProperties": schema.get("additionalProperties") is not False}


def alternatives(root: Node, schema: Any, budget: Budget) -> list[Node]:
    """Schemas that together allow what this one does. Each has one `type`, and no reference or combinator on top."""
    found = []
    for node in _merged(root, [schema], [], budget):
        kinds = node.get("type", [kind for kind in TYPES.values() if kind != "integer"])
        for kind in dict.fromkeys(kinds):
            own = {"type": kind} | {key: node[key] for key in KEYWORDS.get(kind, ()) if key in node}
            if "enum" not in node:
                found.append(own)
            elif values := [value for value in node["enum"] if _has_type(value, kind)]:
                found += map(_schema_of, values) if kind in ("object", "array") else [own | {"enum": values}]
    return found


def _merged(root: Node, waiting: list[Any], parts: list[Node], budget: Budget) -> Iterator[Node]:
    if not waiting:
        merged = merge(parts)
        if len(parts) > 1:  # every branch repeats the parts that came before it
            budget.read(len(json.dumps(merged)))
        yield merged
        return
    schema, *rest = waiting
    if schema is False:
        return
    node = constraints(schema) if isinstance(schema, dict) else {}
    budget.read(len(json.dumps(node)))
    key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in node), None)
    if not key:
        yield from _merged(root, rest, [*parts, node], budget)
        return
    branches = [resolve(root, str(node.pop(key)))] if key == "$ref" else node.pop(key)
    if not isinstance(branches, list):
        raise Unwritable(f"under a malformed `{key}`")
    for chosen in [branches] if key == "allOf" else ([branch] for branch in branches):
        yield from _merged(root, [node, *chosen, *rest], parts, budget)


def _has_type(value: Any, kind: str) -> bool:
    if is_number(value):
        return kind == "number" or (kind == "integer" and value == int(value))
    return TYPES[type(value)] == kind


def _schema_of(value: Any) -> Node:
    """The schema that allows only this object or array."""
    if isinstance(value, list):
        entries = [{"const": entry} for entry in value]
        return {"type": "array", "prefixItems": entries, "items": False, "minItems": len(value)}
    members = {key: {"const": entry} for key, entry in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
