"""The Responses and Messages APIs without a model: what their bodies become, and how they fail."""

import json
import random
import re

import openai
import pytest

from tests.router.helpers import HELLO, eventually
from tests.router.test_faults import scripted
from tgi_router.api.anthropic import routes as messages
from tgi_router.api.anthropic.requests import CountTokensRequest
from tgi_router.api.blocks import BlockReader
from tgi_router.api.responses import route as responses
from tgi_router.api.responses.requests import ResponsesRequest
from tgi_router.chat.conversation import Message, PastCall
from tgi_router.chat.events import CallArguments, CallStart, Reasoning, Text, Update
from tgi_router.http.bodies import read_as

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
VALID = {RESPONSES: {"input": "a"}, MESSAGES: {"messages": HELLO, "max_tokens": 5}}
CONVERSATION = [
    Message("system", "Be brief.\n\nBe kind.", [], {}),
    Message("user", "Tides?", [], {}),
    Message("assistant", "Wait.", [PastCall("f", {"x": 1}, {"id": "a"}), PastCall("g", {}, {"id": "b"})], {}, "Hm."),
    Message("tool", "High", [], {"tool_call_id": "a"}),
    Message("tool", "Error: Closed", [], {"tool_call_id": "b"}),
    Message("user", "Thanks", [], {}),
]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def test_items_become_a_conversation():
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [text("Tides?", "input_text")]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [text("Hm.", "reasoning_text")]},
        {"role": "assistant", "content": [text("Wait", "output_text"), {"type": "refusal", "refusal": "."}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"x": 1}'},
        {"type": "function_call", "call_id": "b", "name": "g", "arguments": "null"},
        {"type": "function_call_output", "call_id": "a", "output": [text("High", "input_text")]},
        {"type": "function_call_output", "call_id": "b", "output": "Error: Closed"},
        {"role": "user", "content": "Thanks"},
    ]
    body = {"input": items, "instructions": "Be brief.", "reasoning": {"effort": "low", "summary": "auto"}}
    conversation = responses.read_conversation(read_as(ResponsesRequest, body))
    assert (conversation.messages, conversation.reasoning_effort) == (CONVERSATION, "low")


def test_blocks_become_a_conversation():
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        text("Wait."),
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
        {"type": "tool_use", "id": "b", "name": "g", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("High")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "Closed", "is_error": True},
        text("Thanks") | {"cache_control": {"type": "ephemeral"}},
    ]
    turns = [
        {"role": role, "content": one} for role, one in (("user", "Tides?"), ("assistant", said), ("user", results))
    ]
    body = {"messages": turns, "system": [text("Be brief."), text("Be kind.")], "output_config": {"effort": "low"}}
    for thinking, thinks in ((None, False), ({"type": "disabled"}, False), ({"type": "adaptive"}, True)):
        conversation = messages.read_conversation(read_as(CountTokensRequest, body | {"thinking": thinking}))
        assert (conversation.messages, conversation.reasoning_effort) == (CONVERSATION, "low")
        assert conversation.template_variables["enable_thinking"] is thinks


CALL = [CallStart(0, "id", "f"), CallArguments(0, "{}")]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], [("text", "")]),
        ([Text(" \n")], [("text", " \n")]),
        ([Text("  a b "), *CALL], [("text", "  a b "), ("call", "{}")]),
        ([Reasoning("so"), Text("\n\n"), *CALL, Text("\n"), *CALL], [("reasoning", "so"), *[("call", "{}")] * 2]),
        ([Reasoning("\n\n"), Text("yes")], [("text", "yes")]),
    ],
)
def test_blocks_do_not_depend_on_how_the_text_is_cut(events, expected):
    chance = random.Random(0)
    for _ in range(20):
        reader, changes = BlockReader(), []
        for event in events:
            cut = None if isinstance(event, CallStart) else chance.randint(0, len(event.text))
            parts = [event] if cut is None else [event._replace(text=t) for t in (event.text[:cut], event.text[cut:])]
            changes += [change for part in parts for change in reader.read(Update([part], [], None))]
        changes += reader.read(Update([], [], "eos_token"))
        assert [(block.kind, block.text) for block in reader.blocks] == expected
        assert re.fullmatch("(start(delta)*stop)+", "".join(change.what for change in changes))


@pytest.fixture(scope="module")
def router():
    with scripted("--max-concurrent-requests", "1") as running:
        yield running


def saying(*content, role="user"):
    return [{"role": role, "content": list(content)}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
REFUSED = [
    (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing, so `previous_response_id`"),
    (RESPONSES, {"conversation": {"id": "c"}}, "stores nothing, so `conversation`"),
    (RESPONSES, {"background": True}, "stores nothing, so `background`"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]: the type 'item_reference' is not"),
    (RESPONSES, {"input": saying({"type": "input_image"})}, "input[0].content[0]: the type 'input_image' is not"),
    (RESPONSES, {"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id: Field required"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]: the type 'web_search' is not supported"),
    (RESPONSES, {"tool_choice": {"type": "file_search"}}, "no built-in"),
    (RESPONSES, {"tool_choice": {"type": "function", "name": "absent"}}, "absent"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "no logprobs"),
    (RESPONSES, {"input": []}, "`input` cannot be empty"),
    (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
    (RESPONSES, {"temperature": -1}, "`temperature`"),
    (RESPONSES, {"model": "m" * 513}, "up to 512"),
    (MESSAGES, {"messages": saying(text("a"), IMAGE)}, "messages[0].content[1]: the type 'image' is not supported"),
    (MESSAGES, {"messages": saying(RESULT | {"content": [IMAGE]})}, "content[0].content[0]: the type 'image'"),
    (MESSAGES, {"messages": saying(RESULT, role="assistant")}, "belongs in a message of role `user`"),
    (MESSAGES, {"messages": saying(*[RESULT] * 5000) * 2}, "up to 8192 messages and tool results. Given: 10000"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124' is not supported"),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": {}}] * 129}, "at most 128"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "needs a `name`"),
    (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "`mcp_servers` cannot be used"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": [], "system": "a"}, "`messages` cannot be empty"),
    (MESSAGES, {"stop_sequences": list("abcde")}, "up to 4"),
]


@pytest.mark.parametrize(("path", "fields", "words"), REFUSED, ids=[words for *_, words in REFUSED])
def test_what_cannot_be_done_is_refused_by_name(router, path, fields, words):
    answer = router.http.post(path, json=VALID[path] | fields | {"stream": True})
    error = answer.json()["error"]
    assert (answer.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]
    assert answer.json().get("type") == ("error" if path == MESSAGES else None)


def start(router, call, *args, **keywords):
    count, answer = len(router.shard.admitted), router.pool.submit(call, *args, **keywords)
    return eventually(lambda: router.shard.admitted[count:])[0], answer


@pytest.mark.parametrize(
    ("path", "overloaded", "failed"),
    [(RESPONSES, (429, "rate_limit_error"), "server_error"), (MESSAGES, (529, "overloaded_error"), "api_error")],
)
def test_statuses_of_overload_and_failure(router, path, overloaded, failed):
    request, running = start(router, router.http.post, path, json=VALID[path] | {"temperature": 0.5, "top_k": 3})
    parameters = router.shard.last_requests[0].parameters
    assert (parameters.temperature, parameters.top_k) == (0.5, 3)
    refused = router.http.post(path, json=VALID[path])
    assert (refused.status_code, refused.json()["error"]["type"]) == overloaded
    router.shard.tell(request, "error")
    answer = running.result()
    assert (answer.status_code, answer.json()["error"]["type"]) == (500, failed)
    assert answer.headers["x-should-retry"] == "false"


def fail_after_a_token(router, path):
    """Returns the events of the stream."""
    lines = []

    def read():
        with router.http.stream("POST", path, json=VALID[path] | {"stream": True}) as answer:
            for line in answer.iter_lines():
                lines.append(line)

    request, reading = start(router, read)
    router.shard.tell(request, "token")
    eventually(lambda: any("delta" in line for line in lines))
    router.shard.tell(request, "error", "out of order")
    reading.result()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


def test_a_stream_that_fails_ends_with_an_error(router):
    *_, error = fail_after_a_token(router, MESSAGES)
    assert (error["type"], error["error"]["type"]) == ("error", "api_error")
    *earlier, error, failed = fail_after_a_token(router, RESPONSES)
    assert openai.types.responses.ResponseErrorEvent.model_validate(error).sequence_number == len(earlier)
    response = openai.types.responses.ResponseFailedEvent.model_validate(failed).response
    assert (response.status, response.output_text, response.output[0].status) == ("failed", "x", "incomplete")
    assert "out of order" in response.error.message
    assert error["error"]["message"] == response.error.message
