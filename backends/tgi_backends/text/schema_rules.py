"""A JSON schema as Lark rules.

llguidance can compile a schema itself, but rounds integers beyond 2^53. So we write the rules for such integers, and
for the objects and arrays that contain them. Every other part is handed to llguidance whole, as a `%json` rule: a leaf.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from tgi_backends.text import numbers
from tgi_backends.text.schema import Node, Unwritable, constraints, merge, narrow_schema, resolve, subschemas

_OPTIONS = {
    # If any white space were allowed, a model could emit it for ever.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # As in TGI, oneOf counts as anyOf, and keywords that a grammar cannot express are passed over.
    "coerce_one_of": True,
    "lenient": True,
}
_COMMA, _COLON = "/, ?/", "/: ?/"
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # no \u escapes, which could spell a listed key a second way
_CHOICES = ("$ref", "allOf", "anyOf", "oneOf")
_STRING_KEYS = ("minLength", "maxLength", "pattern", "format")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", float: "number", type(None): "null"}
_MOST_WRITTEN = 400_000  # characters
_MOST_READ = 2_000_000  # characters; a part of the schema counts again for each part that holds it
# How many leaves are tested for being satisfiable, and how long they may be: a longer one could crash llguidance.
_MOST_CHECKS, _LONGEST_CHECKED = 256, 2048


class _GiveUp(Exception):
    """Leave the whole schema to llguidance. The message says where the trouble is."""


def schema_rules(name: str, schema: Node) -> str:
    """Lark rules for the schema. The top one is called `name`, and the others start with it. Raises ValueError."""
    schema = copy.deepcopy(schema)
    narrow_schema(schema)
    if any(map(_has_big_number, subschemas(schema))):
        try:
            return _Writer(name, schema).write()
        except (_GiveUp, RecursionError) as error:
            _refuse_rounding(schema, str(error) if isinstance(error, _GiveUp) else "in so deep a schema")
    return f"{name}: {_left_to_llguidance(schema)}"


def _has_big_number(node: Node) -> bool:
    return numbers.has_big_bound(node) or numbers.has_rounded_value(node)


def _refuse_rounding(schema: Node, where: str) -> None:
    """Tighter bounds still give a valid answer, but a rounded value does not."""
    if any(numbers.has_rounded_value(node) or numbers.has_rounded_range(node) for node in subschemas(schema)):
        raise ValueError(f"an integer beyond 2^53 cannot be kept exact {where}. Make it a string") from None


def _left_to_llguidance(schema: Node) -> str:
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


def _counts(node: Node, least_key: str, most_key: str) -> tuple[int, int]:
    least, most = node.get(least_key, 0), node.get(most_key, 2**31)
    if type(least) is not int or type(most) is not int or min(least, most) < 0:
        raise Unwritable(f"beside a malformed `{least_key}` or `{most_key}`")
    return least, min(most, 2**31)


class _Writer:
    """Collects rules. Each method returns a rule's name or body, or "" if nothing satisfies its part of the schema."""

    def __init__(self, name: str, root: Node) -> None:
        self._name = name
        self._root = root
        self._rules: list[str] = []
        self._known: dict[int, tuple[Any, str]] = {}  # by id; holding the schema keeps its id from being reused
        self._reused: set[str] = set()
        self._leaves: dict[str, str] = {}
        self._written = self._read = 0

    def write(self) -> str:
        if not (whole := self._rule(self._root)):
            raise ValueError("nothing satisfies the schema")
        return "\n".join([f"{self._name}: {whole}", *self._rules])

    def _add(self, *choices: str, name: str = "") -> str:
        if not (body := " | ".join(filter(None, choices))):
            return ""
        self._written += len(body) + len(self._name)
        if self._written > _MOST_WRITTEN:
            raise _GiveUp("in so large a schema")
        name = name or f"{self._name}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _rule(self, schema: Any) -> str:
        if id(schema) in self._known:
            self._reused.add(name := self._known[id(schema)][1])
            return name
        name = f"{self._name}_part{len(self._known)}"
        self._known[id(schema)] = schema, name  # before it is written, since it may refer to itself
        if self._add(self._all_of([schema]), name=name):
            return name
        if name in self._reused:
            raise _GiveUp("beside a recursive schema that nothing satisfies")
        self._known[id(schema)] = schema, ""
        return ""

    def _all_of(self, schemas: list[Any]) -> str:
        if any(one is False for one in schemas):
            return ""
        if not all(isinstance(one, dict | bool) for one in schemas):
            raise _GiveUp("beside a schema that is not an object")
        parts = [part for one in schemas if one is not True and (part := constraints(one))]
        self._read += len(_quote(parts)) + 50
        if self._read > _MOST_READ:
            raise _GiveUp("in so large a schema")
        whole = parts[0] if len(parts) == 1 else {"allOf": parts or [{}]}
        inside = list(subschemas(whole))
        has_references = any("$ref" in one for one in inside)
        if has_references or any(map(_has_big_number, inside)):
            try:
                return self._add(*self._choices(parts))
            except Unwritable as error:
                if has_references:  # a leaf is cut off from the definitions that they point to
                    raise _GiveUp(error) from None
                _refuse_rounding(whole, str(error))
        return self._leaf(whole)

    def _leaf(self, schema: Node) -> str:
        body = _left_to_llguidance(schema)
        if body not in self._leaves:
            # llguidance passes over an impossible branch of a schema, but fails on one that is a rule of its own.
            is_checked = len(body) <= _LONGEST_CHECKED and len(self._leaves) < _MOST_CHECKS
            is_impossible = is_checked and "Unsatisfiable schema" in LLMatcher.validate_grammar(f"start: {body}")
            self._leaves[body] = "" if is_impossible else self._add(body)
        return self._leaves[body]

    def _choices(self, parts: list[Node]) -> Iterator[str]:
        for place, part in enumerate(parts):
            if key := next((key for key in _CHOICES if key in part), None):
                return self._branches(parts[:place], part, key, parts[place + 1 :])
        node = merge(parts)
        return self._values(node) if "enum" in node else self._types(node)

    def _branches(self, before: list[Node], part: Node, key: str, after: list[Node]) -> Iterator[str]:
        branches = [resolve(self._root, str(part[key]))] if key == "$ref" else part[key]
        if not isinstance(branches, list):
            raise Unwritable(f"under a malformed `{key}`")
        if rest := {other: value for other, value in part.items() if other != key}:
            # Properties are generated in the order in which the schema lists them.
            is_first = "properties" in list(part)[: list(part).index(key)]
            before, after = ([*before, rest], after) if is_first else (before, [rest, *after])
        for chosen in [branches] if key == "allOf" else ([branch] for branch in branches):
            schemas = [*before, *chosen, *after]
            yield self._rule(schemas[0]) if len(schemas) == 1 else self._all_of(schemas)

    def _values(self, node: Node) -> Iterator[str]:
        kinds, others = node.get("type", _TYPES.values()), []
        for value in node["enum"]:
            if numbers.is_number(value):
                if numbers.satisfies(value, node):
                    yield _literal(value)
            elif _TYPES[type(value)] not in kinds:
                continue
            elif not numbers.is_rounded(value):
                others.append(value)
            elif beside := sorted(node.keys() - {"enum", "type"}):
                raise Unwritable(f"inside a value of `enum` or `const` that stands beside `{beside[0]}`")
            else:
                yield _literal(value)
        if others:
            yield self._without_numbers(node | {"enum": others})

    def _without_numbers(self, node: Node) -> str:
        has_members = any(isinstance(value, dict | list) for value in node["enum"])
        keys = node.keys() - {*numbers.LOWER, *numbers.UPPER} if has_members else ("enum", *_STRING_KEYS)
        leaf = {key: value for key, value in node.items() if key in keys}
        if any("$ref" in one or numbers.has_rounded_value(one) for one in subschemas(leaf)):
            raise Unwritable("inside a schema that also has `enum` or `const`")
        return self._leaf(leaf)

    def _types(self, node: Node) -> Iterator[str]:
        for kind in node.get("type", _TYPES.values()):
            if kind in ("integer", "number"):
                yield from self._numbers(node, kind)
            elif kind in ("object", "array"):
                yield self._object(node) if kind == "object" else self._array(node)
            else:
                own = {key: node[key] for key in _STRING_KEYS if key in node}
                yield self._leaf({"type": kind, **own})

    def _numbers(self, node: Node, kind: str) -> Iterator[str]:
        own = {key: node[key] for key in (*numbers.LOWER, *numbers.UPPER, "multipleOf") if key in node}
        low, high = numbers.integer_range(node)
        if not numbers.has_big_bound(node):
            yield self._leaf({"type": kind, **own})
        elif "multipleOf" not in node:
            if low <= numbers.EXACT and high >= -numbers.EXACT:
                small = {key: bound for key, bound in own.items() if abs(bound) <= numbers.EXACT}
                yield self._leaf({"type": kind, "minimum": -numbers.EXACT, "maximum": numbers.EXACT} | small)
            if patterns := "|".join(numbers.big_number_patterns(low, high, exponents=kind == "number")):
                yield f"/{patterns}/"
        elif (multiples := numbers.few_multiples(node)) is None:
            _refuse_rounding(own, "under `multipleOf`")
            yield self._leaf({"type": kind, **own})
        elif multiples:
            yield f"/{'|'.join(map(str, multiples))}/"

    def _object(self, node: Node) -> str:
        if "patternProperties" in node:
            raise Unwritable("under `patternProperties`")
        others, required = node.get("additionalProperties", True), node.get("required", [])
        properties = node.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        least, most = _counts(node, "minProperties", "maxProperties")
        # `tails[count]` is the rule for the rest of the object after that many members. Without `maxProperties`, the
        # last one also covers every higher count.
        top = most if most < 2**31 else max(least, 1)
        self._read += 20 * (top + 1) * (len(properties) + 1)
        if self._read > _MOST_READ:
            raise _GiveUp("in so large a schema")

        def then(member: str, count: int, tails: list[str]) -> str:
            tail = tails[min(count + 1, top)]
            return f"{_COMMA if count else ''} {member} {tail}" if member and tail and count < most else ""

        extra = self._unlisted_member(list(properties), others)
        tails = [""] * (top + 1)
        for count in reversed(range(top + 1)):
            end = '"}"' if count >= least else ""
            if extra and count == top < most:
                tails[count] = self._add(f"({_COMMA} {extra})* {end}")
            else:
                tails[count] = self._add(end, then(extra, count, tails))
        needed = set(required)
        for key, schema in reversed(properties.items()):
            value = self._rule(schema)
            member = value and self._add(f"{_literal(key)} {_COLON} {value}")
            tails = [
                self._add(then(member, count, tails), "" if key in needed else tail) for count, tail in enumerate(tails)
            ]
        return tails[0] and f'"{{" {tails[0]}'

    def _unlisted_member(self, listed: list[str], schema: Any) -> str:
        if not (value := self._rule(schema)):
            return ""
        but_listed = f" & ~({' | '.join(map(_literal, listed))})" if listed else ""
        key = self._add(_KEY + but_listed, name=f"{self._name.upper()}_KEY{len(self._rules)}")
        return self._add(f"{key} {_COLON} {value}")

    def _array(self, node: Node) -> str:
        prefix, items = node.get("prefixItems", []), node.get("items", True)
        if not isinstance(prefix, list) or isinstance(items, list):
            raise Unwritable("unless `prefixItems` is a list and `items` is one schema")
        least, most = _counts(node, "minItems", "maxItems")
        rules, item = [self._rule(schema) for schema in (prefix or [items])[:most]], self._rule(items)
        if "" in rules or not item:
            rules = rules[: [*rules, ""].index("")]
            most = len(rules)
        if least > most:
            return ""
        rest = ""
        if most > len(rules):
            limit = most - len(rules) if most < 2**31 else ""
            rest = f"({_COMMA} {item}){{{max(least - len(rules), 0)},{limit}}}"
        for place in reversed(range(len(rules))):
            rest = self._add(f"({_COMMA if place else ''} {rules[place]} {rest}){'' if place < least else '?'}")
        return f'"[" {rest} "]"'
