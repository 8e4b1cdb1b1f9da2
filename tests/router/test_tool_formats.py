"""Each kind of format is learned from a small template of our own, and each real one from its model's template."""

import json
import re
from functools import partial

import pytest

from tests.router.calling import BOOKING, CALLS, QUESTION, TOOLS, Model, past_calls, tools_of
from tests.router.conftest import serving
from tests.support.fixtures import FIXTURES
from tests.support.scripted_model import make_scripted_model, tags_in
from tgi_backends.text import grammar
from tgi_router.chat.events import CallArguments
from tgi_router.chat.tools import schemas as tool_schemas
from tgi_router.chat.tools.markup import Markup

REAL = FIXTURES.parents[2] / "shared" / "fixtures" / "chat-templates"


@pytest.fixture(autouse=True)
def without_trials(monkeypatch):
    monkeypatch.setattr(grammar, "survives_trial", lambda _: True)  # each would start a process


def template(call, before="", between="", after="", macros=""):
    """`call` writes the function `f`."""
    return (
        macros + "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
        "{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{{ '' if loop.first else " + repr(between) + " }}" + call + "{% endfor %}" + after + "{% endif %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def each(argument, between=""):
    return (
        "{% for k, v in f.arguments | items %}{{ '' if loop.first else '" + between + "' }}" + argument + "{% endfor %}"
    )


JSON, RAW = "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
QUOTING = (
    "{% macro q(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}{% for k, w in v | items %}"
    "{{ k }}:{{ q(w) }}{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is sequence %}[{% for w in v %}{{ q(w) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v }}{% endif %}{% endmacro %}"
)
OWN = {
    "tagged": template("<|use|>{{ f | tojson }}<|used|>", between="\n"),
    "list": template('{"n": {{ loop.index }}, "do": "{{ f.name }}", "with": ' + JSON + "}", "[DOING][", ", ", "]"),
    "named": template("[DOING]{{ f.name }}[WITH_ID]{{ c.id }}[WITH]" + JSON),
    "bare": template('{"tool": "{{ f.name }}", "input": ' + JSON + "}", between="\n"),
    "indented": template("{{ f | tojson(indent=2) }}", "Steps: [", ",", "]"),
    "text": template("<|use|>{{ f.name + ' ' + f.arguments }}<|used|>"),
    "xml": template("<|use|><to={{ f.name }}>\n" + each("<set={{ k }}>\n" + RAW + "\n</set>\n") + "</to>"),
    "pairs": template("<|use|>{{ f.name }}" + each("<|k|>{{ k }}<|v|>" + RAW + "<|end|>") + "<|used|>"),
    "typed": template(
        "<|use|>{{ f.name }}:" + each('<a id="{{ k }}" raw="{{ v is string }}">' + RAW + "</a>") + "<|used|>"
    ),
    "quoted": template("<|use|>{{ f.name }}{{ q(f.arguments) }}<|used|>", macros=QUOTING),
    "python": template("{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", "<|use|>[", ", ", "]"),
}


def own_model(folder, kind, tokens="special"):
    tags = [*tags_in(OWN[kind]), "<|user|>", "<|tool|>"]
    return Model(
        folder, OWN[kind], special=tags if tokens == "special" else [], added=tags if tokens == "added" else []
    )


def rendered(model, calls, dump=lambda arguments: arguments):
    """The template's text from the question on, if the calls answer it."""
    reply = {"role": "assistant", "content": "", "tool_calls": past_calls(calls, dump=dump)}
    return model.chat.render([QUESTION, reply], WHOLE_TOOLS, add_generation_prompt=False).text.split("ferry?")[-1]


def written(model, calls):
    dump = partial(json.dumps, ensure_ascii=False) if model.chat.source == OWN["text"] else lambda arguments: arguments
    return rendered(model, calls, dump).removeprefix("</s><|assistant|>").removesuffix("</s>")


WHOLE_TOOLS = [{"type": "function", "function": {"name": "ferry", "description": "", "parameters": {"properties": {}}}}]
BARRED = [
    ("unknown", {}),
    ("ferry", {"seats": 2}),
    ("ferry", {"port": "a", "seats": 10}),
    ("ferry", {"port": "a", "deck": "middle"}),
    ("ferry", {"port": "a", "surplus": "b"}),
    ("ferry", {"port": "a", "stops": [{"hours": 1}]}),
]


def check_history(model, calls):
    """Calls with another server's ids, and their results, reach the prompt in order."""
    ids = ["call_with_a_long_id_1", "call_with_a_long_id_2"][: len(calls)]
    reply = {"role": "assistant", "content": None, "tool_calls": past_calls(calls, ids, json.dumps)}
    reply["tool_calls"][-1]["function"]["arguments"] = "null"
    results = [{"role": "tool", "tool_call_id": one, "content": f"Result{n}"} for n, one in enumerate(ids)]
    prompt = model.prompt([QUESTION, reply, *results]).text
    before, after = prompt.split("Which ferry?")
    assert re.search("ferry.*a}, b.*Result0.*Result1", after, re.DOTALL), after
    assert "ferry_times" in after and "Where from" in before
    return after


@pytest.mark.parametrize("tokens", ["special", pytest.param("added", marks=pytest.mark.slow), "plain"])
@pytest.mark.parametrize("kind", OWN)
def test_a_format_is_learned(tmp_path, kind, tokens):
    model = own_model(tmp_path, kind, tokens)
    text = written(model, CALLS)
    assert model.says(text) == ("", CALLS)
    assert len([event for event in model.events if isinstance(event, CallArguments)]) > 30  # streamed as they come
    assert model.says(text, stop=["ferry", "a}"]) == model.says(text, tool_choice="required") == ("", CALLS)
    assert model.says(text, parallel_tool_calls=False) is None
    assert model.says("Plain <|us words\n") == ("Plain <|us words\n", [])
    assert model.says("Plain", tool_choice="required") is None
    if kind != "bare":
        assert model.says(f"Wait. {text}") == ("Wait. ", CALLS)
    assert [call for call in BARRED if model.says(written(model, [call]))] == []
    check_history(model, CALLS)


@pytest.mark.parametrize("kind", ["named", "pairs", "quoted"])
def test_a_special_token_that_is_spelt_out_is_text(tmp_path, kind):
    model = own_model(tmp_path, kind)
    text = written(model, CALLS)
    letters = [token for character in text for token in model.tokenizer.encode(character, False)]
    assert model.says(letters) == (text, [])
    typed = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": past_calls([(text, {text: text})])}]
    harmless = [QUESTION, {"role": "assistant", "tool_calls": past_calls([("a", {"b": "c"})])}]
    typed, harmless = (
        [token for token in model.prompt(messages).ids if token in model.tokenizer.special_ids]
        for messages in (typed, harmless)
    )
    assert typed == harmless


@pytest.mark.parametrize("kind", ["named", "xml"])
def test_a_call_or_an_answer_in_json(tmp_path, kind):
    model, body = own_model(tmp_path, kind), {"response_format": {"type": "json_object"}}
    assert model.says(written(model, CALLS), **body) == ("", CALLS)
    assert model.says('{"a": 1}', **body) == ('{"a": 1}', [])
    assert model.says("Plain", **body) is None


def members(**properties):
    return {"type": "object", "properties": properties}


TREE = {"$defs": {"t": members(kids={"type": "array", "items": {"$ref": "#/$defs/t"}}, n={"type": "integer"})}}
MANY = {f"k{number}": {"type": "integer"} for number in range(70)}
# A schema for the argument `a`, values that it must let through, and values that it must bar.
SCHEMAS = {
    "look-ahead": ({"type": "string", "pattern": "^(?=.*[0-9]).+$", "maxLength": 3}, ["ab1"], ["abc1"]),
    "pattern": ({"type": "string", "pattern": r"^[a-z]/\d+$"}, ["a/12"], ["a/", "xa/1"]),
    "date": ({"type": "string", "format": "date"}, ["2024-02-29"], ["2024-13-01"]),
    "largest float": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0.5, 7], [-1]),
    "fine step": ({"type": "number", "multipleOf": 1e-12, "maximum": 2}, [0.5], [3]),
    "big integer": ({"const": 2**63 + 1}, [2**63 + 1], [2**63]),
    "unknown type": ({"type": "float"}, [0.5], []),
    "any": ({}, ["word", 3, {"b": [None, False]}, [], ""], []),
    "optional": ({"type": ["string", "null"]}, [None, "nu", "3"], []),
    "mixed": ({"enum": ["1", 2, [3]]}, ["1", 2, [3]], [3, [4]]),
    "union": ({"anyOf": [{"type": "string"}, members(b={"type": "integer"})]}, ["b", {"b": 1}], [{"b": "c"}]),
    "map": ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"x y": 1, "z": 2}], [{"x": "y"}]),
    "open": (members(b={"type": "integer"}) | {"additionalProperties": True}, [{"c": 1, "b": 2}], [{"b": "c"}]),
    "counted": (
        members(b={}, c={}, d={}) | {"required": ["d"], "minProperties": 2, "maxProperties": 2},
        [{"c": 1, "d": 2}],
        [{"d": 1}, {"b": 1, "c": 2}, {"b": 1, "c": 2, "d": 3}],
    ),
    "tuple": (
        {"type": "array", "items": [{"type": "integer"}, {"type": "null"}], "maxItems": 2},
        [[1, None]],
        [[None]],
    ),
    "recursive": ({"$ref": "#/$defs/t"}, [{"n": 1, "kids": [{"kids": [], "n": 2}]}], [{"kids": [{"n": "x"}]}]),
    "many optional": (members(**MANY), [{"k69": 1, "k3": 2, "k60": 3, "k0": 4}], [{"k70": 1}]),
    "many required": (members(**MANY) | {"required": list(MANY)}, [dict.fromkeys(MANY, 1)], [{"k0": 1}]),
    "key patterns": ({"type": "object", "patternProperties": {"^x": {"type": "integer"}}}, [{"x": 1}], []),
}


@pytest.mark.parametrize("kind", ["tagged", "xml", "quoted"])
def test_arguments_are_held_to_their_schema_and_typed_by_it(tmp_path, kind):
    model, wrong = own_model(tmp_path, kind), []
    for name, (schema, good, bad) in SCHEMAS.items():
        for value in good + bad:
            calls = [("f", {"a": value})]
            answer = model.says(written(model, calls), tools=tools_of(f=members(a=schema) | TREE))
            if json.dumps(answer) != json.dumps(("", calls) if value in good else None):
                wrong.append((name, value, answer))
    assert wrong == []


@pytest.mark.parametrize("kind", ["tagged", "xml", "pairs", "quoted", "python"])
def test_unlisted_arguments_and_repeated_ones(tmp_path, kind):
    model, calls = own_model(tmp_path, kind), [("f", {"ab": "x", "a": 1, "a b": "y"})]
    schema = members(a={"type": "integer"}) | {"additionalProperties": {"type": "string"}}
    assert model.says(written(model, calls), tools=tools_of(f=schema)) == ("", calls)
    twice = written(model, [("f", {"a": 1, "zz": 2})]).replace("zz", "a")
    assert model.says(twice, tools=tools_of(f=schema)) is None


def test_the_grammar_grows_in_step_with_the_arguments(tmp_path):
    model, sizes = own_model(tmp_path, "tagged"), []
    for count in (10, 40):
        assert model.says("Hi", tools=tools_of(f=members(**dict(list(MANY.items())[:count]))))
        sizes.append(len(model.grammar.source))
    assert sizes[1] < 4 * sizes[0]


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(20)} | {"d20": {"type": "null"}}
WORDS = {"enum": [f"{number}" for number in range(1000)]}
MULTIPLYING = {
    "key": {"f": members(**{"k" * 5000: {"anyOf": [{"type": "null"}] * 500}})},
    "branches": {"f": members(a={"allOf": [WORDS, {"anyOf": [{"type": "string"}] * 200}]})},
    "types": {"f": members(a=WORDS | {"type": ["string"] * 200})},
    "tools": {f"f{n}": members(a={"$ref": "#/$defs/d0"}) | {"$defs": DOUBLING} for n in range(40)},
}


@pytest.mark.parametrize("name", MULTIPLYING)
def test_a_schema_that_multiplies_is_cut_short(tmp_path, monkeypatch, name):
    model, merged, written = own_model(tmp_path, "xml"), [], []
    merge, lark = tool_schemas.merge, Markup.lark
    monkeypatch.setattr(tool_schemas, "_MOST_READ", 100_000)
    monkeypatch.setattr(tool_schemas, "merge", lambda parts: merged.append(len(str(parts))) or merge(parts))
    monkeypatch.setattr(Markup, "lark", lambda *given: written.append(len(str(given[1:]))) or lark(*given))
    assert model.says("Hi", tools=tools_of(**MULTIPLYING[name])) == ("Hi", [])
    assert sum(merged) + sum(written) < 300_000
    assert len(written) < (2000 if name == "tools" else 200)


def test_a_template_that_writes_calls_only_for_null_content(tmp_path):
    source = OWN["text"].replace(
        "{{ m.content }}{% if m.tool_calls %}", "{{ m.content or '' }}{% if m.content is none %}"
    )
    model = Model(tmp_path, source)
    check_history(model, CALLS)
    reply = {"role": "assistant", "content": "Wait.", "tool_calls": past_calls(CALLS)}
    assert re.search("Wait.*ferry_times", model.prompt([QUESTION, reply]).text)


def test_a_template_that_has_the_name_only_in_the_id(tmp_path):
    model = Model(tmp_path, template("<|use|>{{ c.id }}<|with|>" + JSON))
    assert model.says("<|use|>functions.ferry_times:7<|with|>{}") == ("", CALLS[1:])
    assert "<|use|>functions.ferry_times:1<|with|>{}" in check_history(model, CALLS)


HERMES = '<tool_call>\n{"name": "ferry_times", "arguments": {}}\n</tool_call>'
# By the start of a file's name: a regex for the calls in what it renders, or else a call as its makers describe it.
TEMPLATES = {
    "CohereForAI-c4ai-command-r-plus": r"\nAction:.*?\]```\n",
    "CohereForAI-c4ai-command-r7b": r"<\|START_ACTION.*END_ACTION\|>",
    "GLM": r"\n<tool_call>.*</tool_call>",
    "HuggingFaceTB": [HERMES],
    "Mistral-Small": r"\[TOOL_CALLS.*(?=</s>)",
    "NousResearch": r"<tool_call>.*</tool_call>",
    "Qwen-Qwen2.5": r"<tool_call>.*</tool_call>",
    "Qwen-Qwen3": r"<think>.*</tool_call>",
    "Qwen3-Coder": r"<tool_call>.*</tool_call>",
    "deepseek-ai-DeepSeek-R1": r"<｜tool▁calls▁begin.*calls▁end｜>",
    "deepseek-ai-DeepSeek-V3.1": r"<｜tool▁calls▁begin.*calls▁end｜>",
    "google-gemma-2": [HERMES],
    "google-gemma-4": r"<\|tool_call>.*",
    "ibm-granite": ['<|tool_call|>[{"name": "ferry_times", "arguments": {}}]'],
    "meta-llama-Llama-3.1": r'\{"name.*\}',
    "meta-llama-Llama-3.2": r'\{"name.*\}',
    "microsoft": [HERMES],
    "mistralai-Ministral": r"\[TOOL_CALLS.*(?=</s>)",
    "mistralai-Mistral-Nemo": r"\[TOOL_CALLS.*(?=</s>)",
    "moonshotai": r"<\|tool_calls_section_begin.*section_end\|>",
    "openai": r" to=functions.*(?=<\|call)",
}
LLAMA = '{"name": "ferry_times", "parameters": {}}'
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
# What the models also write, with how many calls that is.
VARIANTS = {
    "Mistral-Small": {"[TOOL_CALLS]ferry_times[ARGS]{}": 1},
    "mistralai-Mistral-Nemo": {'[TOOL_CALLS][{"name": "ferry_times", "arguments": {}}]': 1},
    "mistralai-Ministral": {"[THINK]Hm[/THINK][TOOL_CALLS]ferry_times[ARGS]{}": 1},
    "meta-llama-Llama-3.1": {f"<|python_tag|>{LLAMA}; {LLAMA}": 2, f"{LLAMA}\n{LLAMA}": 2},
    "openai": {
        THOUGHT + "<|channel|>commentary to=functions.ferry_times <|constrain|>json<|message|>{}": 1,
        THOUGHT + " to=functions.ferry_times<|channel|>commentary json<|message|>{}": 1,
    },
}


@pytest.mark.skipif(not REAL.is_dir(), reason="needs shared/fixtures/chat-templates")
@pytest.mark.parametrize("tokens", ["special", pytest.param("added", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_template(tmp_path, name, tokens):
    (path,) = REAL.glob(f"{name}*.jinja")
    source = path.read_text()
    tags = [*tags_in(source), "<|constrain|>", *re.findall("</?(?:tool_call|arg_key|arg_value)>", source + HERMES)]
    ends = ["</s>", *(tag for tag in tags if re.search("im_end|eot_id|END_OF_TURN|end▁of|<.call|<turn", tag))]
    model = Model(tmp_path, source, **{"special": [], tokens: tags}, eos=ends)
    if isinstance(TEMPLATES[name], list):
        assert model.says(TEMPLATES[name][0]) == ("", CALLS[1:])
    else:

        def write(calls):
            return re.search(TEMPLATES[name], rendered(model, calls), re.DOTALL)[0]

        calls = CALLS[:1] if name.startswith(("meta", "openai")) else CALLS
        for choice in ("auto", "required"):
            assert model.says(write(calls), tool_choice=choice, separate_reasoning=True) == ("", calls)
        assert [call for call in BARRED if model.says(write([call]))] == []
    for text, count in VARIANTS.get(name, {}).items():
        assert model.says(text, separate_reasoning=True) == ("", CALLS[1:] * count)
    assert model.says("Plain words") == ("Plain words", [])
    after = check_history(model, CALLS)
    assert "<｜Assistant｜><｜end" not in after


@pytest.mark.slow
def test_a_tool_loop_through_the_engine(tmp_path):
    text = written(own_model(tmp_path / "probe", "pairs"), CALLS)
    folder = make_scripted_model(tmp_path / "model", OWN["pairs"], {"": f"Wait. {text}", "Booked": "Done."})
    with serving(folder) as server:
        options = {"model": "any", "messages": [QUESTION], "tools": TOOLS, "temperature": 0, "stop": ["use", "12"]}
        message = server.openai.chat.completions.create(**options).choices[0].message
        assert (message.content, json.loads(message.tool_calls[0].function.arguments)) == ("Wait. ", BOOKING)
        chunks = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**options, stream=True)]
        parts = [call.function.arguments for one in chunks for call in one.delta.tool_calls or [] if not call.index]
        assert (json.loads("".join(parts)), chunks[-1].finish_reason) == (BOOKING, "tool_calls")
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Booked"} for call in message.tool_calls]
        options["messages"] += [message, *results]
        assert server.openai.chat.completions.create(**options).choices[0].message.content == "Done."


def test_calls_in_qwens_tags_may_always_be_a_line_apart(tmp_path):
    model = Model(tmp_path, template("<tool_call>\n{{ f | tojson }}\n</tool_call>"))
    assert model.says(f"{HERMES}\n{HERMES}") == model.says(HERMES * 2) == ("", CALLS[1:] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tagged", "xml"])
def test_the_most_tools_that_a_request_may_have(tmp_path, kind):
    model, calls = own_model(tmp_path, kind), [("f127", {"key_127_9": "a", "key_127_0": 3})]
    kinds = [{"type": "integer", "minimum": 1}, {"type": "string"}] * 5
    schemas = {f"f{n}": members(**{f"key_{n}_{k}": one for k, one in enumerate(kinds)}) for n in range(128)}
    assert model.says(written(model, calls), tools=tools_of(**schemas)) == ("", calls)
