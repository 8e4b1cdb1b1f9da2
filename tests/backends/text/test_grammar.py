"""Whatever path is taken through the masks, the text must satisfy an independent validator."""

import json
import random
import re
from functools import cache

import jsonschema
import numpy as np
import pytest
from outlines_core.json_schema import build_regex_from_schema

from tests.backends.text.samples import tokenizer_of
from tgi_backends.text.grammar import GrammarCompiler, GrammarError
from tgi_backends.text.stream import TextStream

# Two of these models have more rows than their tokenizers have tokens.
VOCAB_SIZES = {"llama3-tied": 576, "qwen2-moe": 576, "baichuan-13b": 801, "beacon-llama": 512, "gguf-llama3-tied": 640}
PROPERTIES = {
    "name": {"type": "string", "maxLength": 5},
    "age": {"type": "integer"},
    "id": {"type": "string", "format": "uuid"},
    "when": {"type": "string", "format": "date-time"},
    "code": {"type": "string", "pattern": "^a/[0-9]{2}$"},
    "kind": {"enum": ["<é>", "a-b c", 1, None]},
    "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
}
SCHEMA = {
    "properties": PROPERTIES,
    "required": list(PROPERTIES),
    "$defs": {"tag": {"oneOf": [{"type": "boolean"}, {"type": "number"}]}},
}


@cache
def compiler_of(name):
    return GrammarCompiler(tokenizer_of(name), VOCAB_SIZES[name])


def allowed(matcher):
    row = np.full(30, -1, np.int32)
    matcher.fill_mask(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def answers(name, kind, source, count=5):
    tokenizer, generator = tokenizer_of(name), random.Random(0)
    for _ in range(count):
        matcher, stream = compiler_of(name).compile(kind, source), TextStream(tokenizer, [])
        while (token := generator.choice(allowed(matcher))) not in tokenizer.eos_ids:
            assert token < tokenizer.vocab_size and token not in tokenizer.special_ids
            matcher.advance(token)
            stream.push(token)
        yield stream.text + stream.flush()


def accepts(schema, value):
    tokenizer, matcher = tokenizer_of("qwen2-moe"), compiler_of("qwen2-moe").compile("json", json.dumps(schema))
    for token in [*tokenizer.encode(json.dumps(value)), tokenizer.eos_id]:
        if token not in allowed(matcher):
            return False
        matcher.advance(token)
    return True


@pytest.mark.parametrize("name", VOCAB_SIZES)
@pytest.mark.parametrize("pattern", [r"^(\d{1,3}\.){3}\d{1,3}$", r" (yes|no) 😀\n/é+", r"</s><\|im_end\|>.{3}"])
def test_answers_match_the_regex(name, pattern):
    for text in answers(name, "regex", pattern):
        assert re.fullmatch(pattern, text, re.ASCII)


@pytest.mark.parametrize("name", VOCAB_SIZES)
@pytest.mark.parametrize("kind", ["json", "regex"])
def test_answers_satisfy_the_schema_also_as_the_regex_that_tgis_router_makes(name, kind):
    source = json.dumps(SCHEMA) if kind == "json" else build_regex_from_schema(json.dumps(SCHEMA))
    for text in answers(name, kind, source):
        jsonschema.validate(json.loads(text), SCHEMA)
        assert json.loads(text).keys() == PROPERTIES.keys()


def test_tool_schemas_of_tgis_routers_are_followed():
    tool = {"properties": {"_name": {"const": "f"}, "on": {"type": "boolean"}}, "required": ["_name", "on"]}
    schema = {"$functions": {"f": tool}, "properties": {"function": {"anyOf": [{"$ref": "#/$functions/f"}]}}}
    assert accepts(schema, {"function": {"_name": "f", "on": True}})
    assert not accepts(schema, {"function": {"_name": "f", "on": True, "more": 1}})
    assert not accepts(schema, {"function": 1})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"a": {}}, "additionalProperties": True},
        {"properties": {"a": {}}, "required": ["a", "b"]},
        {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
        {"properties": {"a": {}}, "$ref": "#/$defs/more", "$defs": {"more": {"properties": {"b": {}}}}},
    ],
)
def test_objects_that_need_other_keys_stay_open(schema):
    assert accepts(schema, {"a": 1, "b": 2})


def test_a_lark_grammar_is_followed():
    for text in answers("baichuan-13b", "lark", 'start: "(" start ")" | "x"'):
        assert text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2)


def test_requests_do_not_share_their_place_and_only_eos_follows_the_end():
    tokenizer, compiler = tokenizer_of("llama3-tied"), compiler_of("llama3-tied")
    first, second = compiler.compile("regex", "a"), compiler.compile("regex", "a")
    (token,) = tokenizer.encode("a", add_special_tokens=False)
    first.advance(token)
    assert (allowed(first), allowed(second)) == ([571, 574, 575], [token])
    first.advance(574)
    assert allowed(first) == [571, 574, 575]
    with pytest.raises(GrammarError):
        second.advance(token + 1)


def chain(length):
    rules = "".join(f'r{number}: r{number + 1} "x"\n' for number in range(length))
    return f'start: r0\n{rules}r{length}: "a"'


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("regex", "(", "unclosed group"),
        ("regex", "(?=a)b", "look-around"),
        ("json", "{", "invalid"),
        ("json", "[]", "object"),
        ("json", '{"type": "text"}', "Invalid type"),
        ("json", '{"$ref": "#"}', "no text satisfies"),
        ("lark", "start: absent", "absent"),
        pytest.param("json", "[" * 5000, "invalid", id="deep-json"),
        pytest.param("lark", chain(20000), "too deeply nested", id="deep-lark"),
    ],
)
def test_a_bad_grammar_fails_alone(kind, source, cause):
    with pytest.raises(GrammarError, match=cause):
        compiler_of("llama3-tied").compile(kind, source)


def test_a_large_grammar_is_served():
    words = [f"word number {number}" for number in range(500)]
    assert {json.loads(text) for text in answers("llama3-tied", "json", json.dumps({"enum": words}))} <= set(words)
