"""Numbers that a float64 or an int64 cannot hold. jsonschema is the judge."""

import json
import random
import sys
from itertools import combinations

import jsonschema
import pytest

from tests.backends.text.test_grammar import accepts, answers, compiler_of
from tgi_backends.text.grammar import GrammarError
from tgi_backends.text.schema_rules import schema_rules

BIG = 1234567890123456789
ID = {"enum": [BIG, -(10**30) - 1, 12, 'é"\\', None]}


def assert_agrees(schema, values):
    validator = jsonschema.Draft202012Validator(schema)
    verdicts = [validator.is_valid(value) for value in values]
    assert [accepts(schema, value) for value in values] == verdicts
    assert len(set(verdicts)) == 2


@pytest.mark.parametrize("value", [BIG, -(2**64) - 1, {"a": [BIG, {}], "b": "x"}])
@pytest.mark.parametrize("key", ["const", "enum"])
def test_a_big_integer_is_answered_exactly(key, value):
    source = json.dumps({key: value if key == "const" else [value]})
    assert [json.loads(text) for text in answers("llama3-tied", "json", source, 2)] == [value] * 2


def test_big_integers_are_exact_wherever_they_stand():
    properties = {
        "a": {"type": "integer"},
        "id": {"$ref": "#/$defs/id"},
        "list": {"type": "array", "items": ID, "minItems": 1, "maxItems": 3},
        "pair": {"type": "array", "prefixItems": [{"type": "string"}, ID], "items": False},
        "map": {"type": "object", "additionalProperties": ID},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    }
    schema = {"properties": properties, "required": ["id"], "additionalProperties": False, "$defs": {"id": ID}}
    values = [{}, {"a": 1}, {"id": BIG, "other": 1}, {"id": BIG, "list": []}, {"id": 12, "list": [12] * 4}]
    for one in (BIG, BIG + 1, int(float(BIG)), -(10**30) - 1, 12, None):
        values += [{"id": one}, {"a": 5, "id": one, "next": None}, {"id": 12, "next": {"id": one}}]
        values += [
            {"id": 12, "list": [one] * 3},
            {"id": 12, "pair": ["x", one]},
            {"id": 12, "map": {"k": one, "l": 12}},
        ]
    assert_agrees(schema, values)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("bounds", [(-(2**63), 2**63 - 1), (0, 2**64), (BIG, BIG + 1500), (-3.4e38, 3.4e38)])
@pytest.mark.parametrize("keys", [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")])
def test_wide_bounds_hold_to_the_last_digit(kind, bounds, keys):
    low, high = map(int, bounds)
    values = [edge + step for edge in (low, high, 0, 2**53) for step in (-1, 0, 1)]
    values += [random.Random(seed).randint(2 * low - high, 2 * high - low) for seed in range(10)]
    assert_agrees({"type": kind, **dict(zip(keys, bounds, strict=True))}, values)


def test_the_largest_and_smallest_floats_are_bounds():
    largest = sys.float_info.max
    assert_agrees({"type": "number", "minimum": -largest, "maximum": largest}, [0.5, -6.02e23, 1e300, "a"])
    assert_agrees({"type": "number", "minimum": 5e-324, "maximum": 3.4e38}, [0, 0.5, 6.02e23, 1e39])
    assert_agrees({"type": "integer", "multipleOf": 2, "minimum": -(2**63), "maximum": 2**64}, [-4, 3, 2**65])
    assert_agrees({"type": "number", "multipleOf": 2, "maximum": BIG}, [-4, 3, BIG + 1])
    assert_agrees({"type": "string", "maxLength": 2**63}, ["a", 1])


def test_a_big_integer_is_refused_rather_than_rounded():
    with pytest.raises(GrammarError, match="cannot be kept exact under `patternProperties`"):
        compiler_of("llama3-tied").compile("json", json.dumps({"patternProperties": {"a": ID}}))


def schemas_with(big):
    enum, wide = {"enum": [1, big]}, {"type": "integer", "maximum": big}
    listed = {"type": "object", "properties": {"a": enum, "n": {"type": "string"}}}
    return [
        {"properties": {"a": wide, "n": {"$ref": "#/$defs/s", "pattern": "^Q$"}}, "$defs": {"s": {"type": "string"}}},
        {"properties": {"a": wide, "n": {"anyOf": [{"type": "string"}], "maxLength": 1}}, "required": ["a"]},
        {"properties": {"a": enum, "n": False}, "additionalProperties": False},
        {"properties": {"a": enum, "n": {"enum": ["Q"], "minLength": 2}}, "additionalProperties": False},
        {"enum": ["Q", "bad", big], "minLength": 3},
        {"enum": [1, 2, 1.5, big], "multipleOf": 2},
        {"enum": [1, 1.5, big], "minimum": 2},
        {"enum": [1, big], "const": big},
        {"allOf": [enum, {"type": "integer"}]},
        {"allOf": [enum, {"enum": [True, big]}]},
        {"$ref": "#/$defs/e", "minimum": 2, "$defs": {"e": enum}},
        {"anyOf": [enum, {"type": "string"}], "type": "string"},
        {"anyOf": [listed | {"additionalProperties": False}, {"type": "object", "required": ["x"]}]},
        {"allOf": [listed, {"properties": {"a": {"minimum": 2}}, "required": ["a"]}]},
        {"type": "object", "additionalProperties": enum, "minProperties": 1},
        {"type": "array", "prefixItems": [enum, False]},
        {"type": "array", "items": wide, "allOf": [{"items": {"minimum": 2}}]},
        listed | {"additionalProperties": True},
        {"allOf": [listed, {"additionalProperties": {"type": "integer"}}]},
        {"enum": ["Q", big], "additionalProperties": {"$ref": "#/$defs/e"}, "$defs": {"e": enum}},
        listed | {"additionalProperties": {"type": "integer"}, "required": ["a"]},
    ]


@pytest.mark.parametrize("big", [2**60, BIG])
@pytest.mark.parametrize("place", range(len(schemas_with(0))))
def test_other_keywords_hold_beside_a_big_integer(place, big):
    schema = schemas_with(big)[place]
    schema = schema | {"type": "object"} if "properties" in schema else schema
    values = [1, 2, 1.5, big, big + 1, "Q", "bad", True, [], [1], [big], [big, 1], {}]
    for one in (1, big, big + 1, "Q"):
        values += [{"a": one}, {"a": one, "n": "Q"}, {"a": one, "n": "bad"}]
        if "allOf" in schema or schema.keys() & {"additionalProperties", "minProperties"}:  # else it is closed
            values += [{"a": one, "x": 1}, {"a": one, "ab": "Q"}, {"x": one}]
    assert_agrees(schema, values)


@pytest.mark.parametrize("others", [True, False])
@pytest.mark.parametrize(
    "counts", [{"minProperties": 2}, {"maxProperties": 1}, {"minProperties": 1, "maxProperties": 2}]
)
def test_properties_are_counted_beside_a_big_integer(counts, others):
    schema = {"properties": {"a": ID, "n": {"type": "string"}}, "additionalProperties": others, **counts}
    members = {"a": BIG, "n": "Q", "x": 1, "y": 2}.items()
    assert_agrees(schema, [dict(some) for count in range(5) for some in combinations(members, count)])


@pytest.mark.parametrize("step", [2, 7])
@pytest.mark.parametrize("low", [BIG, -BIG, 10**30])
def test_multiples_in_a_narrow_range(low, step):
    schema = {"type": "integer", "minimum": low, "maximum": low + 10, "multipleOf": step}
    assert_agrees(schema, range(low - 3, low + 14))


def test_a_value_that_a_float_holds_is_never_refused():
    assert_agrees({"patternProperties": {"a": {"enum": [2**60]}}}, [{"a": 2**60}, {"a": 2**60 + 1}])


@pytest.mark.parametrize("least", [-(2**63), -(2.0**63)])
def test_the_least_int64_is_a_value(least):
    assert_agrees({"enum": [least]}, [least, 0])


def test_a_schema_that_many_keys_share_is_written_once():
    shared = {"type": "integer", "enum": [BIG] + ["a"] * 55_000}
    schema = {"type": "object", "required": list(map(str, range(2000))), "additionalProperties": shared}
    assert schema_rules("start", schema).count(str(BIG)) == 1


def test_work_is_limited_even_if_it_writes_nothing():
    branches = [{"type": "string", "minLength": number} for number in range(2000)]
    with pytest.raises(ValueError, match="in so large a schema"):
        schema_rules("start", {"anyOf": branches, "enum": [BIG] * 20_000})
