"""What an operator sees: the key, CORS, metrics, traces, and slots that come back."""

import json
import socket

import httpx
import openai
import pytest

from tests.router.helpers import HELLO, KEY, eventually, generate, metric
from tests.support.fixtures import cases


def test_the_key_guards_every_post_and_no_get(guarded):
    paths = guarded.http.get("/api-doc/openapi.json").json()["paths"]
    with httpx.Client(base_url=guarded.url, trust_env=False) as stranger:
        assert {stranger.post(path, json={}).status_code for path in paths if "post" in paths[path]} == {401}
        gets = [path for path in paths if "get" in paths[path]]
        assert {stranger.get(path).status_code for path in [*gets, "/docs"]} == {200}
    with pytest.raises(openai.AuthenticationError) as caught:
        guarded.openai.with_options(api_key="wrong").completions.create(model="any", prompt="a")
    assert caught.value.code == "invalid_api_key"
    assert KEY not in guarded.server.log


@pytest.mark.parametrize(
    ("value", "status"),
    [(f"bearer {KEY}", 200), (f"Bearer {KEY.lower()}", 401), (f"Bearer {KEY}x", 401), (KEY, 401), ("Bearer é", 401)],
)
def test_the_key_is_compared_exactly(guarded, value, status):
    response = guarded.http.post("/tokenize", json={"inputs": "a"}, headers={"authorization": value.encode()})
    assert response.status_code == status


def test_browsers_of_allowed_origins_may_send_the_key(guarded, tiny):
    def preflight(server, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return server.http.options("/generate", headers={"origin": origin, **asked}).headers

    assert preflight(guarded, "https://app.example")["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-origin" not in preflight(guarded, "https://other.example")
    body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    stream = tiny.http.post("/generate_stream", json=body, headers={"origin": "https://other.example"})
    assert stream.headers["access-control-allow-origin"] == "*"


def test_the_payload_limit_holds_without_a_content_length(guarded):
    def send(size):
        body = iter([b'{"inputs": "a"}', b" " * (size - 15)])
        return guarded.http.post("/tokenize", content=body, headers={"content-type": "application/json"}).status_code

    assert (send(10_000), send(10_001)) == (200, 413)


def test_a_request_counts_once_under_tgis_names(tiny):
    names = ["count", "success", "duration_count", "time_to_first_token_duration_count", "generated_tokens_sum"]

    def read():
        invalid = metric(tiny.http, "tgi_request_failure", err="validation")
        return [*(metric(tiny.http, f"tgi_request_{name}") for name in names), invalid]

    before = read()
    tiny.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 3, "ignore_eos": True})
    generate(tiny.http, path="/generate_stream")
    generate(tiny.http, "")
    assert [now - then for now, then in zip(read(), before, strict=True)] == [3, 2, 2, 2, 7, 1]
    assert metric(tiny.http, "tgi_batch_inference_success", method="decode") > 0


def test_a_repeated_prompt_counts_as_a_prefix_hit(tiny):
    case = cases("llama3-tied")[-1]
    generate(tiny.http, case["prompt"])
    before = metric(tiny.http, "tgi_prefix_cache_hit_tokens")
    generate(tiny.http, case["prompt"])
    assert 0.9 < (metric(tiny.http, "tgi_prefix_cache_hit_tokens") - before) / len(case["input_ids"]) <= 1


def test_a_trace_joins_the_callers(guarded):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    body = {"inputs": "a", "parameters": {"max_new_tokens": 2}}
    guarded.http.post("/generate", json=body, headers={"traceparent": f"00-{trace}-{parent}-01"})

    def spans():
        return {span.name: span for span in guarded.spans() if span.trace_id.hex() == trace}

    eventually(lambda: len(spans()) == 3)
    request, child = spans()["POST /generate"], spans()["generate"]
    assert (request.parent_span_id.hex(), child.parent_span_id) == (parent, request.span_id)
    assert request.start_time_unix_nano < child.start_time_unix_nano < child.end_time_unix_nano


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots(guarded, stream):
    body = json.dumps({"prompt": "a", "n": 4, "ignore_eos": True, "stream": stream})
    head = f"authorization: Bearer {KEY}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    dropped = metric(guarded.http, "tgi_request_failure", err="dropped")
    with socket.create_connection(("127.0.0.1", guarded.server.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: test\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: metric(guarded.http, "tgi_kv_cache_used_tokens"))
        refusal = generate(guarded.http, "")  # overload is tested before validity
        error = refusal.json()
        assert "--max-concurrent-requests" in error.pop("hint")
        assert (refusal.status_code, error) == (429, {"error": "Model is overloaded", "error_type": "overloaded"})
    eventually(lambda: not metric(guarded.http, "tgi_kv_cache_used_tokens"))
    assert metric(guarded.http, "tgi_request_failure", err="dropped") == dropped + 1
    assert len(guarded.openai.completions.create(model="any", prompt="a", n=4, max_tokens=1).choices) == 4
