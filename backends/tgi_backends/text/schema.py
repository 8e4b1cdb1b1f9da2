"""Reading a JSON schema as TGI's clients mean it."""

from collections.abc import Iterator
from typing import Any

# "$functions" is where TGI's routers keep the schemas of tools.
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "$functions")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_SCHEMAS = (*_COMBINATORS, "items", "prefixItems", "additionalProperties")
_OPENING_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties")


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
