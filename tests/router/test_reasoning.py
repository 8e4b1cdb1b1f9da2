"""Thinking in real templates' formats. Replies are written by hand, and a grammar must allow each token of them."""

import json
import random
from pathlib import Path

import pytest

from tests.router.conftest import serving
from tests.router.in_process import InProcess
from tests.support.scripted_model import make_scripted_model, tags_in
from tgi_router.api.anthropic.routes import MESSAGES
from tgi_router.api.responses.route import RESPONSES

TEMPLATES = Path(__file__).parents[3] / "shared" / "fixtures" / "chat-templates"
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.reasoning_content }}{{ m.content }}{% endfor %}<|assistant|>"
OWN = TURNS + "{# <think></think> #}{{ ending }}"
THOUGHT = "Hmm, é: a < b.\n\nSo {x}"
THINK = "<think>\n{}\n</think>\n\n{}"
# The template, its tags that `tags_in` misses, and a reply with places for the thinking and the answer.
MODELS = {
    "own": (None, ["<think>", "</think>"], THINK),
    "qwen": ("Qwen-Qwen3-0.6B", ["<think>", "</think>"], THINK),
    "glm": ("GLM-4.6", ["<think>", "</think>"], "\n<think>{}</think>\n{}"),
    "r1": ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", ["<think>", "</think>"], "{}\n</think>\n\n{}"),
    "v3.1": ("deepseek-ai-DeepSeek-V3.1", ["<think>", "</think>"], "{}</think>{}"),
    "granite": ("ibm-granite-granite-3.3-2B-Instruct", [], "<think>{}</think><response>{}</response>"),
    "ministral": ("mistralai-Ministral-3-14B-Reasoning-2512", [], "[THINK]{}[/THINK]{}"),
    "r7b": (
        "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
        [],
        "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
    ),
    "gemma": ("google-gemma-4-31B-it", ["<|channel>"], "<|channel>thought\n{}\n<channel|>{}"),
    "gpt-oss": (
        "openai-gpt-oss-120b",
        [],
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    ),
}
ASK = {"messages": [{"role": "user", "content": "What is <think>"}], "reasoning_effort": "high"}
SEPARATE = ASK | {"separate_reasoning": True}
TOOLS = {"tools": [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]}
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def serve(folder, name="own", special=True, **settings):
    file, tags, _ = MODELS[name]
    if file and not TEMPLATES.exists():
        pytest.skip("the chat templates are not beside the checkout")
    template = (TEMPLATES / f"{file}.jinja").read_text() if file else OWN
    return InProcess(folder, template, [*tags_in(template), *tags] if special else [], **settings)


def reply(name, thought, answer):
    return MODELS[name][2].format(thought, answer)


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_thinking_is_told_from_the_answer(tmp_path, name, special):
    server, text = serve(tmp_path, name, special), reply(name, THOUGHT, "Paris")
    for format in ({}, {"guided_choice": ["Paris", "Lyon"]}):
        message = server.chat(SEPARATE | format, text)["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == (THOUGHT, "Paris")
    assert not server.allows(SEPARATE | format, reply(name, THOUGHT, "Rome"))
    assert not server.allows(SEPARATE | format, text.partition(THOUGHT)[0] + THOUGHT)
    assert server.allows(SEPARATE | {"guided_json": {"type": "integer"}}, reply(name, THOUGHT, "12"))

    kept = server.chat(ASK | TOOLS | {"tool_choice": "none"}, text)["choices"][0]["message"]
    assert kept == {"role": "assistant", "content": server.reference.decode(server.reference.encode(text).ids)}
    assert server.chat(SEPARATE | TOOLS, text)["choices"][0]["message"]["content"] == "Paris"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("ending", ["", "<think>\n"])
def test_a_call_begins_only_after_the_thinking(tmp_path, special, choice, ending):
    server, thought = serve(tmp_path, special=special), f"Not <tool_call> nothing, nor {CALL} yet"
    body = SEPARATE | TOOLS | {"tool_choice": choice, "chat_template_kwargs": {"ending": ending}}
    text = reply("own", thought, CALL).removeprefix(ending)
    message = server.chat(body, text)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"], len(message["tool_calls"])) == (thought, None, 1)
    assert not server.allows(body, text[::-1].replace("kcolc", "rehto", 1)[::-1])
    assert server.allows(body, reply("own", thought, "No call").removeprefix(ending)) == (choice == "auto")
    if choice == "auto":
        message = server.chat(body | {"separate_reasoning": False}, text)["choices"][0]["message"]
        assert thought in message["content"] and len(message["tool_calls"]) == 1


@pytest.mark.parametrize("special", [[], ["<think>", "</think>", "<tool_call>", "</tool_call>"]])
def test_a_calls_tag_in_the_thinking_leaves_stop_on(tmp_path, special):
    server, body = InProcess(tmp_path, OWN + "{# <tool_call> #}", special), SEPARATE | TOOLS | {"stop": ["clock"]}
    (choice,) = server.chat(body, reply("own", "No <tool_call> now", "The clock says noon"))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("The ", "stop")
    (choice,) = server.chat(body, reply("own", "A <tool_call> now", CALL))["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "clock", "arguments": "{}"}


_DEEPSEEK = "<\uff5ctool▁calls▁begin\uff5c><\uff5ctool▁call▁begin\uff5c>{}<\uff5ctool▁call▁end\uff5c><\uff5ctool▁calls▁end\uff5c>"  # noqa: E501
THOUGHT_AND_CALL = {
    "qwen": reply("qwen", "Hm", CALL.replace("{}", '{"a": 1}')),
    "glm": reply("glm", "Hm", "<tool_call>clock\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
    "v3.1": reply("v3.1", "Hm", _DEEPSEEK.format('clock<\uff5ctool▁sep\uff5c>{"a": 1}')),
    "granite": '<think>Hm</think><|tool_call|>[{"name": "clock", "arguments": {"a": 1}}]',
    "ministral": reply("ministral", "Hm", '[TOOL_CALLS]clock[ARGS]{"a": 1}'),
    "r7b": '<|START_THINKING|>Hm<|END_THINKING|><|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "clock", '
    '"parameters": {"a": 1}}\n]<|END_ACTION|>',
    "gemma": reply("gemma", "Hm", "<|tool_call>call:clock{a:1}<tool_call|>"),
    "gpt-oss": "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{"a": 1}',
}


@pytest.mark.parametrize("name", THOUGHT_AND_CALL)
def test_a_call_after_thinking_in_responses_and_messages(tmp_path, name):
    server, text = serve(tmp_path, name), THOUGHT_AND_CALL[name]
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    body = {"messages": ASK["messages"], "max_tokens": 900, "thinking": {"type": "enabled"}}
    body |= {"tools": [{"name": "clock", "input_schema": schema}]}
    thinking, call = server.whole(body, text, MESSAGES)["content"]
    assert (thinking["thinking"], call["name"], call["input"]) == ("Hm", "clock", {"a": 1})
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Noon"}
    turns = [
        *ASK["messages"],
        {"role": "assistant", "content": [thinking, call]},
        {"role": "user", "content": [result]},
    ]
    assert "Noon" in server.prompt(body | {"messages": turns}, MESSAGES)

    body = {"input": ASK["messages"], "reasoning": {"effort": "high"}, "tool_choice": "required"}
    body |= {"tools": [{"type": "function", "name": "clock", "parameters": schema}]}
    thinking, call = server.whole(body, text, RESPONSES)["output"]
    assert (thinking["content"][0]["text"], call["name"], json.loads(call["arguments"])) == ("Hm", "clock", {"a": 1})
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Noon"}
    assert "Noon" in server.prompt(body | {"input": [*ASK["messages"], thinking, call, result]}, RESPONSES)


def test_a_format_begins_at_once_if_thinking_is_off_or_not_separated(tmp_path):
    server, format = serve(tmp_path, separate_reasoning=True), {"guided_regex": "yes"}
    text = reply("own", "Hm", "yes")
    assert server.allows(ASK | format, text) and server.allows(ASK | format, "yes")
    for change in ({"separate_reasoning": False}, {"chat_template_kwargs": {"ending": "<think></think>"}}):
        assert server.allows(ASK | format | change, "yes") and not server.allows(ASK | format | change, text)


@pytest.mark.parametrize(
    ("begun", "text", "thinking", "answer", "tokens"),
    [
        (None, "<think>abc</think>de", "abc", "de", 5),
        (None, "<think>abc", "abc", "", 5),
        (None, "\n\nSay <b>", None, "\n\nSay <b>", 0),
        ("<think>a", "bc</think>de", "bc", "de", 3),
        ("Well", "<b>", None, "<b>", 0),
    ],
)
def test_usage_counts_the_thinking(tmp_path, begun, text, thinking, answer, tokens):
    messages = ASK["messages"] + [{"role": "assistant", "content": begun}] * bool(begun)
    written = serve(tmp_path).chat(SEPARATE | {"messages": messages}, text, cached_tokens=3)
    message, usage = written["choices"][0]["message"], written["usage"]
    assert (message.get("reasoning_content"), message["content"]) == (thinking, answer)
    assert usage["completion_tokens_details"] == {"reasoning_tokens": tokens}
    assert usage["prompt_tokens_details"] == {"cached_tokens": 3}


@pytest.mark.parametrize("special", [True, False])
def test_unseparated_content_is_the_models_text(tmp_path, special):
    server, dice = serve(tmp_path, special=special), random.Random(0)
    for _ in range(60):
        text = "".join(dice.choices(["<think>", "</think>", "\n", " ", "<", "</th", "a", "\n" * 20], k=6))
        expected = server.reference.decode(server.reference.encode(text).ids).partition("aa")[0]
        if "a<think>a" not in text and "a</think>a" not in text:
            assert server.chat(ASK | {"stop": "aa"}, text)["choices"][0]["message"]["content"] == expected


@pytest.mark.parametrize("name", ["own", "qwen", "glm", "ministral", "r7b", "gemma", "gpt-oss"])
def test_past_thinking_reaches_the_template(tmp_path, name):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "clock", "arguments": json.dumps({})}}
    turn = {"role": "assistant", "content": "Wait", "reasoning_content": "I need the time", "tool_calls": [call]}
    messages = [*ASK["messages"], turn, {"role": "tool", "tool_call_id": "abcdefghi", "content": "Noon"}]
    assert serve(tmp_path, name).prompt(TOOLS | {"messages": messages}).count("I need the time") == 1


def test_the_effort_reaches_the_template(tmp_path):
    assert "Reasoning: high" in serve(tmp_path, "gpt-oss").prompt(ASK)
    assert serve(tmp_path, "qwen").prompt(ASK | {"reasoning_effort": "none"}).endswith("</think>\n\n")


@pytest.mark.slow
def test_the_flag_separates_a_real_engines_thinking_for_the_openai_client(tmp_path):
    texts = {"": reply("own", THOUGHT, '{"a": 1}'), "time?": reply("own", "A <tool_call> may help", CALL)}
    model = make_scripted_model(tmp_path, OWN, texts, special=["<think>", "</think>"])
    with serving(model, "--separate-reasoning", "--max-total-tokens", 1024) as server:

        def ask(question, **options):
            messages = [{"role": "user", "content": question}]
            return server.openai.chat.completions.create(model="any", messages=messages, temperature=0, **options)

        message = ask("Hello", response_format={"type": "json_object"}).choices[0].message
        assert (message.reasoning_content, message.content) == (THOUGHT, '{"a": 1}')
        chunks = ask("Hello", stream=True)
        assert "".join(getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks) == THOUGHT
        for choice in ("auto", "required"):
            answer = ask("The time?", tool_choice=choice, **TOOLS)
            message = answer.choices[0].message
            assert (message.reasoning_content, len(message.tool_calls)) == ("A <tool_call> may help", 1)
        assert answer.usage.prompt_tokens_details.cached_tokens > 0
