"""Tool calls: the grammar and the parser alone, then with a model whose choices are steered by `logit_bias`."""

import json
import re
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.calling import read_events
from tests.router.helpers import HELLO
from tests.support.fixtures import FIXTURES
from tgi_backends.text.chat import Chat
from tgi_backends.text.grammar import GrammarCompiler
from tgi_backends.text.tokenizer import load_tokenizer
from tgi_router.api.openai.chat import read_conversation
from tgi_router.api.openai.requests import ChatRequest
from tgi_router.chat.events import Text
from tgi_router.chat.rendering import render_conversation
from tgi_router.chat.tools import CallParser, ToolPlan
from tgi_router.chat.tools.formats import BARE, TAGGED
from tgi_router.chat.tools.markup import Markup
from tgi_router.inputs.grammars import json_grammar
from tgi_router.outputs.markers import StopFilter

TOKENIZER = load_tokenizer(FIXTURES / "llama3-tied")
SCHEMAS = {"note": {"type": "object", "properties": {"text": {"type": "string"}}}, 'say "é"': {"type": "object"}}
MARKUP = Markup(TOKENIZER, [], {})
QUICK = settings(derandomize=True, deadline=None, max_examples=100, database=None)


class Tide(pydantic.BaseModel):
    harbour: Literal["north", "south"]


TOOLS = [openai.pydantic_function_tool(Tide, name="tide"), {"type": "function", "function": {"name": "clock"}}]


def cut(text, sizes):
    pieces = []
    for size in sizes:
        pieces, text = [*pieces, text[:size]], text[size:]
    return [(piece, False) for piece in pieces] + [(text, True)]


@QUICK
@given(
    st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1), st.lists(st.integers(0, 3))
)
def test_the_stop_filter_does_not_depend_on_how_text_is_cut(text, stops, sizes):
    expected = text
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    stop_filter = StopFilter(stops)
    assert "".join(stop_filter.push(*piece) for piece in cut(text, sizes)) == expected


@QUICK
@given(
    st.sampled_from([(TAGGED, ""), (TAGGED, "One <tool moment. "), (BARE, "")]),
    st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), st.text('{}"\\é<', max_size=6)), min_size=1, max_size=3),
    st.lists(st.integers(0, 9), max_size=40),
)
def test_the_parser_recovers_calls_however_they_are_cut(start, calls, sizes):
    call_format, preamble = start
    calls = [(name, {"text": text, "inner": {}}) for name, text in calls]
    parser = CallParser(ToolPlan(call_format, MARKUP, SCHEMAS, False, True, None))
    written = preamble + call_format.write(calls)
    assert read_events([event for piece in cut(written, sizes) for event in parser.push(*piece)]) == (preamble, calls)


@pytest.mark.parametrize(
    ("stop", "kept"), [("<", "Hi "), ("<tool_call>", 'Hi <tool_call>{"a'), ('"', 'Hi <tool_call>{"a')]
)
def test_a_stop_string_counts_until_the_opening_of_a_call_is_complete(stop, kept):
    stop_filter = StopFilter([stop], TAGGED.beginning)
    assert "".join(stop_filter.push(*piece) for piece in cut('Hi <tool_call>{"a', [1] * 20)) == kept


def test_a_json_answer_that_starts_like_a_call_is_text():
    parser = CallParser(ToolPlan(BARE, MARKUP, SCHEMAS, False, True, json_grammar({})))
    text = '{"name": "not", "inner": {"name": "note", "parameters": {}}}'
    assert [parser.push(*piece) for piece in cut(text, [12, 5])] == [[], [Text(text[:17])], [Text(text[17:])]]


@pytest.mark.parametrize("call_format", [TAGGED, BARE], ids=["tagged", "bare"])
def test_the_grammar_allows_exactly_what_the_plan_does(call_format):
    compiler = GrammarCompiler(TOKENIZER, TOKENIZER.vocab_size)

    def allows(text, required=False, several=True, answer=None):
        matcher = compiler.compile(
            "lark", ToolPlan(call_format, MARKUP, SCHEMAS, required, several, answer).grammar().source
        )
        mask = np.zeros(TOKENIZER.vocab_size, np.int32)
        for token in [*TOKENIZER.encode(text, False), TOKENIZER.eos_id]:
            matcher.fill_mask(mask)
            if not mask[token // 32] >> token % 32 & 1:
                return False
            matcher.advance(token)
        return True

    call, other = call_format.write([("note", {"text": "é"})]), call_format.write([('say "é"', {})])
    number = json_grammar({"type": "integer"})
    assert allows("Plain <words>\n") and allows(call) and allows(f"{call}\n{other}", required=True)
    assert allows("12", answer=number) and allows(call, answer=number)
    assert not allows("Plain words", required=True)
    assert not allows("Plain words", answer=number)
    assert not allows(call_format.write([("unknown", {})]))
    assert not allows(call_format.write([("note", {"text": 1})]))
    assert not allows(call_format.write([("note", {"surplus": 1})]))
    assert not allows(f"{call}\n{other}", several=False)
    if call_format is TAGGED:
        assert allows(f"One moment. {call}")
        assert not allows(f"One moment. {call_format.write([('unknown', {})])}")


def ask(server, **options):
    options = {"model": "any", "messages": HELLO, "tools": TOOLS, "temperature": 0, "max_tokens": 300} | options
    return server.openai.chat.completions.create(**options).choices[0]


@pytest.mark.parametrize(
    "choice",
    [
        "tide",
        {"type": "function", "function": {"name": "tide"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOLS[0]]}},
    ],
)
@pytest.mark.parametrize("name", ["tiny", "guarded"])
def test_a_chosen_tool_is_called(request, name, choice):
    answer = ask(request.getfixturevalue(name), tool_choice=choice, parallel_tool_calls=False)
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == ("tool_calls", None, "tide")
    assert Tide.model_validate_json(call.function.arguments).harbour in ("north", "south")


def test_a_stop_string_does_not_cut_a_call(tiny):
    answer = ask(tiny, tool_choice="tide", parallel_tool_calls=False, stop=["rbo", "}"])
    (call,) = answer.message.tool_calls
    assert answer.finish_reason == "tool_calls"
    assert Tide.model_validate_json(call.function.arguments).harbour in ("north", "south")


def test_a_typed_control_token_is_listed_as_text_with_its_offsets(tiny):
    def end_tokens(content):
        answer = tiny.http.post("/chat_tokenize", json={"messages": [{"role": "user", "content": content}]}).json()
        assert "".join(token["text"] for token in answer["tokenize_response"]) == answer["templated_text"]
        return [token["id"] for token in answer["tokenize_response"]].count(TOKENIZER.eos_id)

    assert end_tokens("hi" + TOKENIZER.token_bytes(TOKENIZER.eos_id).decode()) == end_tokens("hi")


def test_the_streaming_helper_parses_a_call(tiny):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    with tiny.openai.chat.completions.stream(model="any", messages=HELLO, **options) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.role, len(call.id)) == ("tool_calls", "assistant", 9)
    assert isinstance(call.function.parsed_arguments, Tide)


def test_several_calls_have_their_own_ids(tiny):
    never_end = dict.fromkeys(TOKENIZER.eos_ids, -100)
    answer = ask(tiny, tools=TOOLS[1:], tool_choice="required", logit_bias=never_end)
    calls = answer.message.tool_calls
    assert len({call.id for call in calls}) == len(calls) > 1
    assert (answer.finish_reason, calls[0].function.arguments) == ("length", "{}")


def test_reading_calls_compiles_no_names_on_the_event_loop(monkeypatch):
    name = "f" * 1024
    parser = CallParser(ToolPlan(TAGGED, MARKUP, {name: {"type": "object"}}, False, True, None))
    text = TAGGED.write([(name, {})] * 2)
    with monkeypatch.context() as patch:
        patch.delattr(re, "compile")
        parser.push(text, True)
    assert parser.calls == 2


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_plain_answer_is_still_possible(tiny, choice):
    (letter,) = TOKENIZER.encode("a", False)
    answer = ask(tiny, tool_choice=choice, logit_bias={letter: 100}, max_tokens=3)
    assert (answer.message.content, answer.message.tool_calls) == ("aaa", None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tool_choice": "sonar"}, "Tool error: Tool with name sonar not found"),
        ({"tool_choice": "required", "tools": []}, "needs at least one tool"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "function", "function": {"name": "f" * 1025}}]}, "up to 1024 characters. Given: 1025"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]}, "`object`"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"$ref": "#/no"}}}]}, "grammar"),
    ],
)
def test_tools_that_cannot_work_are_refused(tiny, options, words):
    with pytest.raises(openai.UnprocessableEntityError, match=words):
        ask(tiny, **options)


CALL = {"type": "function", "id": "abc", "function": {"name": "tide", "arguments": '{"harbour": "north"}'}}
RESULT = {"tool_call_id": "abc", "name": "tide", "role": "tool", "content": '{"high": "<6 é>"}'}
HISTORY = {"messages": [*HELLO, {"role": "assistant", "content": None, "tool_calls": [CALL]}, RESULT], "tools": TOOLS}


def test_calls_and_results_reach_a_template_that_knows_tools_intact(guarded):
    text = guarded.http.post("/chat_tokenize", json=HISTORY).json()["templated_text"]
    call = CALL | {"function": {"name": "tide", "arguments": {"harbour": "north"}}}
    messages = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, RESULT]
    tools, _, rest = text.removeprefix("[tools ").partition(" in <tool_call>]")
    assert json.loads(tools) == TOOLS
    assert rest == "".join(json.dumps(message, ensure_ascii=False) for message in messages)


def test_a_template_without_tools_still_shows_them_with_calls_and_results(tiny):
    text = tiny.http.post("/chat_tokenize", json=HISTORY | {"tool_prompt": "Use them."}).json()["templated_text"]
    assert '{"name": "clock"}\nUse them.' in text
    assert '<tool_call>\n{"name": "tide", "arguments": {"harbour": "north"}}\n</tool_call>' in text
    assert RESULT["content"] in text


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('unknown role') }}"], ids=["drops", "refuses"])
def test_results_become_one_user_turn_where_the_template_has_no_place_for_them(otherwise):
    turn = "{% if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% else %}" + otherwise + "{% endif %}"
    chat = Chat(TOKENIZER, {"default": "{% for m in messages %}" + turn + "{% endfor %}"}, {})
    body = ChatRequest.model_validate({"messages": [*HISTORY["messages"], RESULT]})
    block = f"<tool_response>\n{RESULT['content']}\n</tool_response>"
    assert render_conversation(chat, read_conversation(body), None)[0].text.endswith(f"[user]{block}\n{block}")
