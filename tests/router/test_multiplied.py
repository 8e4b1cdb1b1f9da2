"""No request, however it is repeated, rendered or expanded, takes the router past a cap on memory."""

import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.router.helpers import HELLO, events, eventually, metric
from tests.router.scripted_shard import ScriptedShard
from tests.router.test_faults import scripted
from tests.support.fixtures import FIXTURES
from tgi_proto.v3 import generate_pb2 as pb
from tgi_router.http.bodies import BodyBudget
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.prompts import prompt_texts
from tgi_router.inputs.validation import count_echoed_scores

SPARE_MEGABYTES = 400
# The cap also keeps a failing test from taking the machine's memory.
CAPPED = (
    "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30));"
    "from tgi_router.cli import main; main()"
)
TEMPLATE = (
    "{% if tools %}<tool_call>{{ tools | tojson(indent=4) }}{% endif %}{{ '-' * (width or 0) }}"
    "{% for m in messages %}{% if m.role == 'narrator' %}{{ raise_exception(m.content) }}{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson(indent=4) }}{% endif %}{{ eos_token }}{% endfor %}"
)
CHAT = "/v1/chat/completions"


def nest(value, levels, key=None):
    for _ in range(levels):
        value = {key: value} if key else [value]
    return value


TYPED_CONTROLS = "<|eot_id|>" * 190_000
LARGE = (
    "m" * 1_900_000,
    "\U0001f600" * 150_000,
    "\x01" * 300_000,
    TYPED_CONTROLS,
    json.dumps(nest([[]] * 400_000, 150)),
    2**31 - 1,
    10**300,
    [0] * 200_000,
    ["ab"] * 100_000,
    {str(number): 1 for number in range(20_000)},
    {"eos_token": "e" * 1_000_000, "width": 10**9},
    nest([0] * 200_000, 180, "items"),
    nest("m" * 1_000_000, 180),
)
LARGE_JSON = [json.dumps(value, separators=(",", ":")) for value in LARGE]
HOLE = "<large>"
# Valid bodies, with all that would multiply a large value.
MANY = {"n": 100, "stream": True, "max_tokens": 1}
TALK = {"messages": [{"role": "user", "content": ""}] * 10}
PAST_TURN = {"messages": [{"role": "assistant", "content": ""}, *TALK["messages"]]}
NATIVE = {"inputs": "a", "parameters": {"do_sample": True, "best_of": 2, "return_full_text": True, "truncate": 5}}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
BASES = {
    "/": NATIVE,
    "/generate": NATIVE,
    "/generate_stream": {"inputs": "a"},
    "/tokenize": {"inputs": "a"},
    "/chat_tokenize": TALK,
    "/embed": {"inputs": "a", "truncate": True},
    "/v1/embeddings": {"input": "a"},
    CHAT: TALK | MANY,
    "/v1/completions": {"prompt": "a", "echo": True, "logprobs": 5} | MANY,
    "/v1/responses": {"input": "a", "stream": True},
    "/v1/messages": PAST_TURN | {"stream": True, "max_tokens": 1},
    "/v1/messages/count_tokens": PAST_TURN,
    "/invocations": TALK | MANY,
    LOAD: {"lora_name": "lora", "lora_path": "a", "load_inplace": True},
    UNLOAD: {"lora_name": "lora"},
    "/vertex": {"instances": [TALK]},
}


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    config = tmp_path_factory.mktemp("template") / "tokenizer_config.json"
    given = json.loads((FIXTURES / "llama3-tied" / config.name).read_text())
    config.write_text(json.dumps(given | {"chat_template": TEMPLATE}))
    with scripted("--tokenizer-config-path", str(config), program=CAPPED) as running:
        running.shard.ends_at_once = True
        running.at_rest = peak_megabytes(running)
        yield running


class EmbeddingShard(ScriptedShard):
    def Info(self, request, context):
        return pb.InfoResponse(task="embed", vocab_size=576, device_type="cpu")

    def Embed(self, request, context):
        return pb.EmbedResponse(embeddings=[{"values": [1, 2]} for _ in request.inputs])


@pytest.fixture(scope="module")
def embedding_router():
    with scripted(program=CAPPED, shard=EmbeddingShard) as running:
        running.at_rest = peak_megabytes(running)
        yield running


def peak_megabytes(router):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{router.process.pid}/status").read_text())[1]) >> 10


def send(router, path, body):
    content = body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))
    answer = router.http.post(path, content=content, headers={"content-type": "application/json"})
    assert peak_megabytes(router) < router.at_rest + SPARE_MEGABYTES, content[:2000]
    return answer


def fields(schema, components, base):
    """A body for each field that the schema has at any depth, with a hole in that field."""
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from fields(option, components, base)
    if "items" in schema:
        base = base if isinstance(base, list) and base else [None]
        yield from ([one, *base[1:]] for one in (HOLE, *fields(schema["items"], components, base[0])))
    if "properties" in schema:
        base = least(schema, components) | (base if isinstance(base, dict) else {})
        for name, inner in schema["properties"].items():
            yield from (base | {name: one} for one in (HOLE, *fields(inner, components, base.get(name))))
        yield base | {"unknown": HOLE}


def least(schema, components):
    """The smallest value that the schema allows."""
    if "$ref" in schema:
        return least(components[schema["$ref"].rpartition("/")[2]], components)
    if "properties" in schema:
        return {name: least(schema["properties"][name], components) for name in schema.get("required", [])}
    if schema.get("type") == "object":
        return {}
    return [] if "items" in schema else schema.get("const") or schema.get("enum", ["a"])[-1]


def try_every_field(request, path, values):
    router = request.getfixturevalue("embedding_router" if "embed" in path else "router")
    if path == UNLOAD:
        router.http.post(LOAD, json=BASES[LOAD])
    statuses = (200, 400, 413, 422, 404) if path == UNLOAD else (200, 400, 413, 422)
    assert router.http.post(path, json=BASES[path]).status_code == 200
    document = router.http.get("/api-doc/openapi.json").json()
    assert {name for name, route in document["paths"].items() if "post" in route} == BASES.keys()
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    bodies = sorted({json.dumps(body) for body in fields(schema, document["components"]["schemas"], BASES[path])})
    assert len(bodies) > 1
    chance = random.Random(path)
    for body in bodies:
        for value in chance.sample(LARGE_JSON, values):
            answer = send(router, path, body.replace(f'"{HOLE}"', value))
            assert answer.status_code in statuses, (body, value[:50], answer.text[:200])
            most = 40_000_000 if "tokenize" in path else 200_000
            most += len(value) * ("return_full_text" in body)
            most += 3 * len(value) * (path == "/v1/responses")  # three of its events repeat the request's settings
            assert len(answer.content) < (most if answer.is_success else 15_000), (body, value[:50])


@pytest.mark.parametrize("path", BASES)
def test_a_large_value_in_every_field(request, path):
    try_every_field(request, path, 1)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("path", BASES)
def test_every_large_value_in_every_field(request, path):
    # These have so many nested fields that every value would take minutes.
    try_every_field(request, path, 3 if path.startswith(("/v1/responses", "/v1/messages")) else len(LARGE))


REPEATED_VARIABLE = {"messages": HELLO * 8000, "chat_template_kwargs": {"eos_token": "e" * 1_000_000}}
DEEP_TOOL = {"messages": HELLO, "tools": [{"function": {"name": "f", "parameters": nest([0] * 100_000, 190, "x")}}]}
CONTROLS = {"messages": [{"role": "user", "content": TYPED_CONTROLS}]}
REFUSED = {
    "listed control tokens": ("/chat_tokenize", CONTROLS, "in parts. Given: more than"),
    "control tokens": (CHAT, CONTROLS, "Given: more than"),
    "model": (CHAT, {"messages": HELLO, "model": "m" * 1_900_000} | MANY, "`model` has up to 512"),
    "variable": (CHAT, REPEATED_VARIABLE, "more than 16000000 characters"),
    "variable on Vertex": ("/vertex", {"instances": [REPEATED_VARIABLE]}, "more than 16000000 characters"),
    "nested tool": ("/invocations", DEEP_TOOL, "more than 16000000 characters"),
    "rendered text": ("/chat_tokenize", TALK | {"chat_template_kwargs": {"width": 5_000_000}}, "up to 4000000"),
    "tokens": ("/tokenize", {"inputs": "1," * 995_000}, "up to 500000 tokens"),
    "grammar": (CHAT, TALK | MANY | {"response_format": {"type": "regex", "value": "x" * 40_001}}, "40001 times 100"),
    "quoted": (CHAT, {"messages": [{"role": "narrator", "content": "x" * 1_000_000 + "end"}]}, "xend"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_multiply_is_refused_briefly(router, name):
    path, body, words = REFUSED[name]
    answer = send(router, path, body)
    assert (answer.status_code, words in answer.text, len(answer.text) < 2500) == (422, True, True), answer.text[:500]


def test_echoes_are_limited_by_their_repeats():
    tokenizer = SimpleNamespace(token_bytes=lambda token: b"x" * token)
    service = SimpleNamespace(settings=SimpleNamespace(payload_limit=2_000_000), tokenizer=tokenizer)
    assert prompt_texts(service, ["a" * 125_000], 128) == ["a" * 125_000]
    for prompts in (["a" * 125_000, "a"], [[1000] * 126]):
        with pytest.raises(InvalidInput, match="up to 16000000 characters"):
            prompt_texts(service, prompts, 128)
    scored = pb.Request(input_ids=[1] * 4000, top_n_tokens=4, prefill_logprobs=True)
    assert count_echoed_scores([scored], 100) == 2_000_000
    with pytest.raises(InvalidInput, match="20000 times 101"):
        count_echoed_scores([scored], 101)


def test_a_body_that_outweighs_the_whole_budget_is_served_alone():
    budget = BodyBudget(100_000)
    assert (budget.take(5_000_000, 0), budget.free) == (100_000, 0)


@pytest.mark.parametrize("priority", [None, -7, 2**63 - 1])
def test_priority_reaches_the_shard(router, priority):
    given = {"priority": priority}
    native = {"inputs": "a", "parameters": given}
    for path, body in (
        ("/generate", native),
        ("/vertex", {"instances": [native]}),
        (CHAT, {"messages": HELLO} | given),
        ("/v1/completions", {"prompt": "a"} | given),
        ("/v1/responses", {"input": "a"} | given),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1} | given),
    ):
        assert send(router, path, body).status_code == 200
        assert [one.priority for one in router.shard.last_requests] == [priority or 0]
    assert "priority" in send(router, CHAT, {"messages": HELLO, "priority": 2**63}).text


def test_each_prompt_is_scored_once(router):
    send(router, "/v1/completions", {"prompt": ["a", "b"], "n": 3, "echo": True, "logprobs": 1})
    assert [one.prefill_logprobs for one in router.shard.last_requests] == [True, False, False] * 2
    parameters = {"best_of": 2, "do_sample": True, "decoder_input_details": True}
    send(router, "/generate", {"inputs": "a", "parameters": parameters})
    assert [one.prefill_logprobs for one in router.shard.last_requests] == [True, False]


def test_a_streamed_choice_waits_for_the_scores_that_another_brings(router, monkeypatch):
    monkeypatch.setattr(router.shard, "ends_at_once", False)
    count, body = len(router.shard.admitted), {"prompt": "a", "n": 2, "echo": True, "logprobs": 0, "stream": True}
    answer = router.pool.submit(router.http.post, "/v1/completions", json=body)
    scorer, other = eventually(lambda: router.shard.admitted[count:])
    router.shard.tell(other, "end", "2")
    eventually(lambda: metric(router.http, "tgi_batch_current_max_tokens") == 100)
    router.shard.tell(scorer, "end", "1")
    assert [event["choices"][0]["text"] for event in events(answer.result())] == ["a1", "a2"]
