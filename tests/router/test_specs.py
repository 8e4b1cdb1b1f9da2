"""Answers against TGI's OpenAPI document, and generated requests against our own."""

import json
from pathlib import Path

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.router.helpers import HELLO, events, generate

TGI_SPEC = Path(__file__).parents[3] / "shared" / "tgi" / "openapi.json"
TOOL = {"type": "function", "function": {"name": "clock"}}
CHAT = {"messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
DETAILED = {"max_new_tokens": 3, "details": True, "top_n_tokens": 2}
BEST_OF = DETAILED | {"best_of": 2, "do_sample": True, "decoder_input_details": True}


def as_json_schema(node):
    """OpenAPI 3.0 has its own way to allow null."""
    if isinstance(node, list):
        return [as_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    converted = {key: as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [{"type": "null"}, converted]} if node.get("nullable") is True else converted


@pytest.fixture(scope="module")
def conforms():
    if not TGI_SPEC.exists():
        pytest.skip("TGI's openapi.json is not beside the checkout")
    components = as_json_schema(json.loads(TGI_SPEC.read_text())["components"])

    def check(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return check


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/generate", {"inputs": "a", "parameters": BEST_OF}, "GenerateResponse"),
        ("/generate", {"inputs": ""}, "ErrorResponse"),
        ("/tokenize", {"inputs": "a é"}, "TokenizeResponse"),
        ("/chat_tokenize", CHAT, "ChatTokenizeResponse"),
        ("/v1/chat/completions", CHAT, "ChatCompletion"),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [TOOL], "tool_choice": "clock"}, "ChatCompletion"),
        ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 3}, "CompletionFinal"),
    ],
)
def test_whole_answers_fit_tgis_spec(tiny, conforms, path, body, name):
    conforms(tiny.http.post(path, json=body).json(), name)


def test_streams_and_status_fit_tgis_spec(tiny, conforms):
    conforms(tiny.http.get("/info").json(), "Info")
    conforms(tiny.http.get("/v1/models").json()["data"][0], "ModelInfo")
    native = events(generate(tiny.http, path="/generate_stream", **DETAILED))
    assert [event["index"] for event in native] == [1, 2, 3]
    for event in native:
        conforms(event, "StreamResponse")
    # TGI's spec wants a role in every delta and a finish reason in every completion chunk. OpenAI's way prevails.
    for chunk in events(tiny.http.post("/v1/chat/completions", json=CHAT | {"stream": True})):
        chunk["choices"][0]["delta"].setdefault("role", "assistant")
        conforms(chunk, "ChatCompletionChunk")
    last = events(tiny.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 3, "stream": True}))[-1]
    conforms(last, "Chunk")


def fuzz(server, paths, examples):
    schema = schemathesis.openapi.from_url(f"{server.url}/api-doc/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    operations = [operation for operation in operations if paths is None or operation.path in paths]
    assert len(operations) >= 2
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    options = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}
    for operation in operations:

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck), **options)
        @given(operation.as_strategy())
        def run(case):
            response = case.call(timeout=120)
            assert response.status_code != 424, response.text
            if not response.headers.get("content-type", [""])[0].startswith("text/event-stream"):
                case.validate_response(response, checks=checks)

        run()
    assert "Traceback" not in server.server.log


@pytest.mark.slow
def test_generated_requests_never_fail_the_server(tiny):
    fuzz(tiny, None, 15)


def test_generated_requests_never_fail_an_embedding_server(embedder):
    fuzz(embedder, ("/embed", "/v1/embeddings"), 15)
