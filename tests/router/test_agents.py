"""The Responses and Messages APIs with their published clients, on a model that is scripted to call two tools."""

import asyncio
import itertools
import json
import re
from pathlib import Path

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.router.conftest import serving
from tests.router.helpers import KEY, eventually, metric
from tests.support.scripted_model import make_scripted_model

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\nCall one with JSON in <tool_call>.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION, THOUGHT, ANSWER = "What is the weather in Paris?", "I need a forecast.", "It is bright at midday."
CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'
WEATHER_CALL, CLOCK_CALL = CALL.format("weather", '{"city": "Paris"}'), CALL.format("clock", "{}")
SCRIPTS = {
    "": f"<think>\n{THOUGHT}\n</think>\n\n{WEATHER_CALL}",
    "Sunny": f"One moment.{CLOCK_CALL}",
    "Noon": ANSWER,
    "Both": f"{WEATHER_CALL}\n{CLOCK_CALL}",
    "Name": '{"city": "Lyon"}',
}
SCHEMAS = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "clock": {"type": "object", "properties": {}},
}
FUNCTIONS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
RESULTS = {"weather": "Sunny", "clock": "Noon"}
CALLS = [("weather", {"city": "Paris"}), ("clock", {})]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    make_scripted_model(folder, TEMPLATE, SCRIPTS, added=["<think>", "</think>"], eos=["<|im_end|>"])
    with serving(folder, "--api-key", KEY, "--max-total-tokens", 2048, key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def anthropic():
    import anthropic  # not at the top, where every run of the tests would pay for it

    return anthropic


@pytest.fixture(scope="module")
def claude(server, anthropic):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        yield client


def user(text):
    return [{"role": "user", "content": text}]


def respond(server, stream, **body):
    if not stream:
        return server.openai.responses.parse(model="any", **body)
    with server.openai.responses.stream(model="any", **body) as streamed:
        return streamed.get_final_response()


def converse(claude, stream, **body):
    if not stream:
        return claude.messages.create(model="any", **{"max_tokens": 4096, **body})
    with claude.messages.stream(model="any", **{"max_tokens": 4096, **body}) as streamed:
        return streamed.get_final_message()


@BOTH_WAYS
def test_a_tool_loop_with_openai(server, stream):
    items, calls, kinds = user(QUESTION), [], []
    for _ in range(3):
        response = respond(server, stream, input=items, tools=FUNCTIONS, instructions="Be brief.")
        items += response.output
        kinds.append([item.type for item in response.output])
        for call in (item for item in response.output if item.type == "function_call"):
            calls.append((call.name, json.loads(call.arguments)))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": RESULTS[call.name]})
    assert (calls, response.output_text, response.status) == (CALLS, ANSWER, "completed")
    assert kinds == [["reasoning", "function_call"], ["message", "function_call"], ["message"]]
    assert items[1].content[0].text.strip() == THOUGHT
    assert 0 < response.usage.input_tokens_details.cached_tokens < response.usage.input_tokens


@BOTH_WAYS
def test_a_tool_loop_with_anthropic(claude, stream):
    messages, calls, turns = user(QUESTION), [], []
    body = {"tools": TOOLS, "system": "Be brief.", "thinking": {"type": "enabled", "budget_tokens": 1024}}
    for _ in range(3):
        counted = claude.messages.count_tokens(model="any", messages=messages, **body).input_tokens
        reply = converse(claude, stream, messages=messages, **body)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        turns.append([*(block.type for block in reply.content), reply.stop_reason])
        uses = [block for block in reply.content if block.type == "tool_use"]
        calls += [(use.name, use.input) for use in uses]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": RESULTS[use.name]} for use in uses]
        messages += [{"role": "assistant", "content": reply.content}, *user(results)]
    assert (calls, reply.content[0].text) == (CALLS, ANSWER)
    assert turns == [["thinking", "tool_use", "tool_use"], ["text", "tool_use", "tool_use"], ["text", "end_turn"]]
    assert messages[1]["content"][0].thinking.strip() == THOUGHT
    assert reply.usage.cache_read_input_tokens > 0


@BOTH_WAYS
def test_parallel_calls_and_tool_choice(server, claude, stream):
    def made(**body):
        output = respond(server, stream, input="Both", tools=FUNCTIONS, **body).output
        return [(item.name, json.loads(item.arguments)) for item in output if item.type == "function_call"]

    def used(**choice):
        content = converse(claude, stream, messages=user("Both"), tools=TOOLS, tool_choice=choice).content
        return [(block.name, block.input) for block in content if block.type == "tool_use"]

    assert made() == made(tool_choice="required") == used(type="auto") == used(type="any") == CALLS
    assert made(parallel_tool_calls=False) == used(type="any", disable_parallel_tool_use=True) == CALLS[:1]
    assert made(tool_choice={"type": "function", "name": "weather"}) == used(type="tool", name="weather") == CALLS[:1]
    assert made(tool_choice="none") == used(type="none") == []


@BOTH_WAYS
def test_structured_output(server, claude, stream):
    assert respond(server, stream, input="Name", text_format=Place).output_parsed == Place(city="Lyon")
    # The script says Lyon, so only the grammar can make it Nice.
    held = {"type": "json_schema", "schema": {"const": {"city": "Nice"}}}
    response = respond(server, stream, input="Name", text={"format": held | {"name": "place"}})
    reply = converse(claude, stream, messages=user("Name"), output_config={"format": held})
    assert json.loads(response.output_text) == json.loads(reply.content[0].text) == {"city": "Nice"}


@BOTH_WAYS
def test_how_a_message_ends(claude, stream):
    stopped = converse(claude, stream, messages=user("Noon"), stop_sequences=["never", " at"])
    assert (stopped.content[0].text, stopped.stop_reason) == ("It is bright", "stop_sequence")
    assert stopped.stop_sequence == " at"
    cut = converse(claude, stream, messages=user("Both"), tools=TOOLS, max_tokens=16)
    assert (cut.content[0].input, cut.stop_reason, cut.usage.output_tokens) == ({}, "max_tokens", 16)
    assert converse(claude, stream, messages=user("Noon" + "." * 1900)).stop_reason == "end_turn"


def checked_events(server, path, body, kind):
    """A stream's events. Each is named after its type, and fits the client's types and our OpenAPI document."""
    answer = server.http.post(path, json=body | {"stream": True})
    found, adapter = events_of(answer), pydantic.TypeAdapter(kind)
    assert re.findall("^event: (.*)$", answer.text, re.MULTILINE) == [event["type"] for event in found]
    for event in found:
        adapter.validate_python(event)
    conforms(server, path, answer, found)
    return found


def events_of(answer):
    return [json.loads(data) for data in re.findall("^data: (.*)$", answer.text, re.MULTILINE)]


def conforms(server, path, answer, values):
    document = server.http.get("/api-doc/openapi.json").json()
    described = document["paths"][path]["post"]["responses"][str(answer.status_code)]["content"]
    schema = described[answer.headers["content-type"]]["schema"] | {"components": document["components"]}
    for value in values:
        jsonschema.Draft202012Validator(schema).validate(value)


def without_repeats(names):
    return [name for name, _ in itertools.groupby(names)]


def item_events(name, has_part=True):
    text = [f"{name}.delta", f"{name}.done"]
    inner = ["content_part.added", *text, "content_part.done"] if has_part else text
    return ["output_item.added", *inner, "output_item.done"]


@pytest.mark.parametrize(("prompt", "first"), [(QUESTION, "reasoning_text"), ("Sunny", "output_text")])
def test_the_events_of_a_response(server, prompt, first):
    found = checked_events(server, "/v1/responses", {"input": prompt, "tools": FUNCTIONS}, ResponseStreamEvent)
    items = item_events(first) + item_events("function_call_arguments", has_part=False)
    names = without_repeats(event["type"].removeprefix("response.") for event in found)
    assert names == ["created", "in_progress", *items, "completed"]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    final = found[-1]["response"]
    assert [event["item"] for event in found if event["type"] == "response.output_item.done"] == final["output"]
    deltas = ["".join(one.get("delta", "") for one in found if one.get("output_index") == index) for index in (0, 1)]
    assert deltas == [final["output"][0]["content"][0]["text"], final["output"][1]["arguments"]]
    assert (final["usage"]["output_tokens_details"]["reasoning_tokens"] > 0) == (first == "reasoning_text")


def test_the_events_of_a_message(server, anthropic):
    body = {"messages": user(QUESTION), "tools": TOOLS, "max_tokens": 99}
    found = checked_events(server, "/v1/messages", body, anthropic.types.RawMessageStreamEvent)
    names = without_repeats(event.get("delta", {}).get("type", event["type"]) for event in found)
    thinking = ["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"]
    call = ["content_block_start", "input_json_delta", "content_block_stop"]
    assert names == ["message_start", *thinking, *call, "message_delta", "message_stop"]
    whole = server.http.post("/v1/messages", json=body)
    anthropic.types.Message.model_validate(whole.json())
    conforms(server, "/v1/messages", whole, [whole.json()])


def test_a_response_that_runs_out_of_tokens_is_incomplete(server):
    huge = {"type": "function", "name": "f", "parameters": {"properties": {"n": {"const": 10**30}}}, "strict": None}
    body = {"input": "Noon", "max_output_tokens": 2, "metadata": {"a": "b"}, "tools": [huge], "tool_choice": "none"}
    whole = server.http.post("/v1/responses", json=body)
    conforms(server, "/v1/responses", whole, [whole.json()])
    last = checked_events(server, "/v1/responses", body, ResponseStreamEvent)[-1]
    assert last["type"] == "response.incomplete"
    for response in map(Response.model_validate, (whole.json(), last["response"])):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert (response.output_text, response.incomplete_details.reason) == (ANSWER[:6], "max_output_tokens")
        assert (response.metadata, response.tools[0].parameters) == ({"a": "b"}, huge["parameters"])


def test_tokens_are_counted_past_the_models_limit(claude, anthropic):
    # The tokenizer has a token for each byte and for each tag.
    expected = len("<user\n") + 3000 + len(">\n<assistant\n")
    assert claude.messages.count_tokens(model="any", messages=user("." * 3000)).input_tokens == expected
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        converse(claude, True, messages=user("." * 3000))


def test_keys(server, anthropic):
    with anthropic.Anthropic(base_url=server.url, auth_token=KEY) as client:
        assert converse(client, False, messages=user("Noon")).content[0].text == ANSWER
    with (
        anthropic.Anthropic(base_url=server.url, api_key=KEY.lower()) as client,
        pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refusal,
    ):
        client.messages.count_tokens(model="any", messages=user("a"))
    assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").responses.create(input="a", extra_headers={"x-api-key": KEY})
    document = server.http.get("/api-doc/openapi.json").json()
    schemes = document["components"]["securitySchemes"]
    offered = [schemes[name] for option in document["paths"]["/v1/messages"]["post"]["security"] for name in option]
    assert [scheme.get("name") or scheme["scheme"] for scheme in offered] == ["bearer", "x-api-key"]


def test_a_grammar_that_the_shard_refuses_gets_a_status_even_in_a_stream(server, claude, anthropic):
    broken = {"type": "json_schema", "schema": {"$ref": "#/missing"}}
    with pytest.raises(openai.BadRequestError):
        respond(server, True, input="a", text={"format": broken | {"name": "a"}})
    with pytest.raises(anthropic.BadRequestError):
        converse(claude, True, messages=user("a"), output_config={"format": broken})


def test_requests_are_counted_and_logged(server):
    before = metric(server.http, "tgi_request_count")
    body = {"input": "Noon", "messages": user("Noon"), "max_tokens": 2, "max_output_tokens": 2}
    for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
        assert server.http.post(path, json=body, headers={"x-request-id": f"id{path}"}).status_code == 200
    assert metric(server.http, "tgi_request_count") == before + 2
    for path in ("/v1/responses", "/v1/messages"):
        line = f"request_id=id{path} method=POST route={path} status=200 .* generated_tokens=2 "
        eventually(lambda line=line: re.search(line, server.server.log))


def tools_that_note(calls):
    def weather(city: str) -> str:
        calls.append(("weather", {"city": city}))
        return RESULTS["weather"]

    def clock() -> str:
        calls.append(("clock", {}))
        return RESULTS["clock"]

    return [weather, clock]


@pytest.mark.slow
@BOTH_WAYS
def test_a_tool_loop_with_openai_agents(server, stream):
    import agents

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            if not stream:
                return (await agents.Runner.run(agent, QUESTION)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result.final_output

    agents.set_tracing_disabled(True)
    calls = []
    agent = agents.Agent("Guide", instructions="Be brief.", tools=[*map(agents.function_tool, tools_that_note(calls))])
    assert (asyncio.run(run()), calls) == (ANSWER, CALLS)


@pytest.mark.slow
@BOTH_WAYS
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_a_tool_loop_with_pydantic_ai(server, monkeypatch, provider, stream):
    from pydantic_ai import Agent

    for name, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", KEY)

    async def run():
        async with Agent(f"{provider}:any", instructions="Be brief.", tools=tools_that_note(calls)) as agent:
            if not stream:
                return await agent.run(QUESTION)
            async with agent.run_stream_events(QUESTION) as streamed:
                return [event async for event in streamed][-1].result

    calls = []
    result = asyncio.run(run())
    assert (result.output, calls) == (ANSWER, CALLS)
    assert result.all_messages()[1].parts[0].part_kind == "thinking"


@pytest.mark.slow
def test_the_examples_in_the_docs(server, capsys):
    page = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("http://127.0.0.1:3000", server.url).replace("any-key", KEY), {"__name__": __name__})
    assert capsys.readouterr().out.count(ANSWER) == 4
