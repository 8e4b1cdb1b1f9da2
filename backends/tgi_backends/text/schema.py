"""Reading a JSON schema as TGI's clients mean it."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tgi_backends.text.numbers import LOWER, UPPER, is_number

Node = dict[str, Any]

# "$functions" is where TGI's routers keep the schemas of tools.
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "$functions")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_SCHEMAS = (*_COMBINATORS, "items", "prefixItems", "additionalProperties")
_OPENING_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties")
_FLOORS = (*LOWER, "minLength", "minItems", "minProperties")
_CEILINGS = (*UPPER, "maxLength", "maxItems", "maxProperties")
# Each keyword of a group changes the meaning of the others in the same schema.
_GROUPS = ({"properties", "patternProperties", "additionalProperties"}, {"prefixItems", "items", "additionalItems"})
_MEMBER_KEYS = {"properties", "additionalProperties"}
_CONSTRAINTS = {"$ref", "type", "enum", "const", "required", "pattern", "format", "multipleOf"}.union(
    _COMBINATORS, _FLOORS, _CEILINGS, *_GROUPS
)


class Unwritable(Exception):
    """A mix of keywords that we cannot write Lark rules for, and must leave to llguidance. The message says which."""


def narrow_schema(schema: dict[str, Any]) -> None:
    """Make a schema that lists properties produce an object with no others, unless it says otherwise.

    The standard allows any other key, and any other type, which leaves a model free to ramble.
    """
    nodes = list(subschemas(schema))
    # An object that several schemas describe together cannot be closed by one of them.
    shared = any(map(_combines, nodes))
    for node in nodes:
        properties, required = node.get("properties"), node.get("required", [])
        if not isinstance(properties, dict):
            continue
        node.setdefault("type", "object")
        all_listed = isinstance(required, list) and all(str(name) in properties for name in required)
        if all_listed and not shared and not any(key in node for key in _OPENING_KEYS):
            node["additionalProperties"] = False


def _combines(node: dict[str, Any]) -> bool:
    parts = sum(key in node for key in ("properties", "$ref", "required", *_COMBINATORS))
    own = "properties" in node and "required" in node
    return parts - own > 1 or (isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1)


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for entry in schema:
            yield from subschemas(entry)
    elif isinstance(schema, dict):
        yield schema
        for key in _SCHEMAS:
            yield from subschemas(schema.get(key))
        for key in _SCHEMA_MAPS:
            if isinstance(schema.get(key), dict):
                yield from subschemas(list(schema[key].values()))


def constraints(node: Node) -> Node:
    """The node without its annotations, its definitions, and the keywords that no grammar can express."""
    return {key: value for key, value in node.items() if key in _CONSTRAINTS}


def resolve(root: Node, pointer: str) -> Any:
    start, *steps = unquote(pointer).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and int(step) < len(target) else None
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if target is None:
        raise Unwritable(f"behind the reference {pointer[:100]}")
    return target


def merge(parts: list[Node]) -> Node:
    """The intersection of schemas that have no `$ref`, `allOf`, `anyOf` or `oneOf`. A `const` becomes an `enum`."""
    merged: Node = {}
    for part in parts:
        for group in _GROUPS:
            ours, theirs = group & merged.keys(), group & part.keys()
            if ours and theirs and ours | theirs != {"items"} and (ours | theirs) - _MEMBER_KEYS:
                raise Unwritable(f"where several schemas combine under `{min(ours | theirs)}`")
        earlier = dict(merged)
        for key, value in part.items():
            if key == "const" or (key == "type" and isinstance(value, str)):
                key, value = "enum" if key == "const" else key, [value]
            if not _is_well_formed(key, value):
                raise Unwritable(f"beside this `{key}`")
            merged[key] = _both(key, merged[key], value) if key in merged else value
        if _MEMBER_KEYS & earlier.keys() and _MEMBER_KEYS & part.keys():
            merged["properties"] = {
                name: {"allOf": [_member(earlier, name), _member(part, name)]} for name in merged.get("properties", {})
            }
    return merged


def _member(node: Node, name: str) -> Any:
    return node.get("properties", {}).get(name, node.get("additionalProperties", True))


def _is_well_formed(key: str, value: Any) -> bool:
    if key in ("type", "required"):
        return isinstance(value, list) and all(isinstance(entry, str) for entry in value)
    if key in (*_FLOORS, *_CEILINGS, "multipleOf"):
        return is_number(value) and (key != "multipleOf" or value > 0)
    return isinstance(value, {"enum": list, "properties": dict}.get(key, object))


def _both(key: str, first: Any, second: Any) -> Any:
    if key in _FLOORS + _CEILINGS:
        return max(first, second) if key in _FLOORS else min(first, second)
    if key == "required":
        return first + second
    if key == "type":
        first, second = ({*kinds, "integer"} if "number" in kinds else {*kinds} for kinds in (first, second))
        return sorted(first & second)
    if key == "enum":
        allowed = set(map(_identity, second))
        return [value for value in first if _identity(value) in allowed]
    if key in ("items", "additionalProperties"):
        return {"allOf": [first, second]}
    if key == "properties":
        return first | second  # for their names; `merge` combines their schemas
    if first != second:
        raise Unwritable(f"where several schemas each have `{key}`")
    return first


def _identity(value: Any) -> Any:
    """Equal for equal JSON values: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(entry)) for key, entry in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return (bool, value) if isinstance(value, bool) else value
