"""Numbers that a float64 or an int64 cannot hold. jsonschema is the judge."""

import json
import random
import sys

import jsonschema
import pytest

from tests.backends.text.test_grammar import accepts, answers, compiler_of
from tgi_backends.text.grammar import GrammarError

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
    assert_agrees({"type": "string", "maxLength": 2**63}, ["a", 1])


def test_a_big_integer_is_refused_rather_than_rounded():
    with pytest.raises(GrammarError, match="cannot be kept exact under `patternProperties`"):
        compiler_of("llama3-tied").compile("json", json.dumps({"patternProperties": {"a": ID}}))
