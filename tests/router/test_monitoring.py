"""Metrics, headers and the request log, over a scripted shard and a clock that the tests set."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.router.conftest import serving
from tests.router.helpers import eventually, generate, metric
from tests.router.test_faults import post, scripted
from tests.router.test_limits import connect, with_settings
from tests.support.fixtures import FIXTURES

# The modules that time requests read the clock from a file's modification time.
ON_A_SET_CLOCK = """
import os, types
from tgi_router import cli
from tgi_router.backend import dispatcher
from tgi_router.pipeline import context, headers
from tgi_router.telemetry import request_log
for module in (dispatcher, context, headers, request_log):
    module.time = types.SimpleNamespace(monotonic=lambda: os.stat({!r}).st_mtime)
cli.main()
"""
SECRET = "my-diagnosis"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    clock = tmp_path_factory.mktemp("clock") / "now"
    clock.touch()
    os.utime(clock, (1000, 1000))
    with scripted("--max-batch-size", "1", program=ON_A_SET_CLOCK.format(str(clock))) as running:

        def send(request_id, path="/generate", **body):
            body = {"inputs": [5, 6, 7]} | body
            return running.pool.submit(running.http.post, path, json=body, headers={"x-request-id": request_id})

        def start(*args, **body):
            count = len(running.shard.admitted)
            answer = send(*args, **body)
            return eventually(lambda: running.shard.admitted[count:])[0], answer

        running.send, running.start = send, start
        running.advance = lambda seconds: os.utime(clock, (clock.stat().st_mtime + seconds,) * 2)
        yield running


def line_of(router, request_id):
    def lines():
        return [line["record"] for line in router.log if line["record"]["fields"].get("request_id") == request_id]

    (line,) = eventually(lines)
    assert line["level"]["name"] == "INFO"
    return line["fields"]


def test_a_wait_in_the_engine_is_queue_time_and_steps_are_the_models(router):
    """The client waits 7 + 2 seconds for its first token, and one more for the rest."""
    expected = {
        ("tgi_request_queue_duration_sum", None): 7,
        ("tgi_batch_inference_duration_sum", "prefill"): 2,
        ("tgi_batch_inference_duration_count", "prefill"): 1,
        ("tgi_request_time_to_first_token_duration_sum", None): 9,
        ("tgi_request_inference_duration_sum", None): 3,
        ("tgi_request_mean_time_per_token_duration_sum", None): 1,
        ("tgi_request_duration_sum", None): 10,
        ("tgi_batch_forward_duration_sum", "prefill"): 1.75,
        ("tgi_batch_forward_duration_sum", "decode"): 0.75,
        ("tgi_batch_decode_duration_sum", "decode"): 0.25,
        ("tgi_batch_inference_duration_sum", "decode"): 1,
        ("tgi_batch_inference_duration_count", "decode"): 2,
        ("tgi_request_input_length_sum", None): 3,
        ("tgi_request_generated_tokens_sum", None): 3,
    }

    def read(name, method):
        return metric(router.http, name, **{"method": method} if method else {})

    before = {key: read(*key) for key in expected}
    key, answer = router.start("timed")
    router.advance(9)
    chunks = {"forward_seconds": [1, 0.75], "delivery_seconds": [0, 0.25], "prompts": [1, 1], "decoded": [0, 0]}
    router.shard.tell(key, "token", "x", {"queue_seconds": 7, "prefill_seconds": 2, "cached_tokens": 2}, chunks)
    prefills = ("tgi_batch_inference_duration_count", "prefill")
    eventually(lambda: read(*prefills) > before[prefills])
    router.advance(1)
    steps = {"forward_seconds": [0.375] * 2, "delivery_seconds": [0.125] * 2, "prompts": [0, 0], "decoded": [1, 1]}
    router.shard.tell(key, "end", "xyz", steps=steps)

    headers = answer.result().headers
    times = {name: headers[f"x-{name}"] for name in ("queue-time", "inference-time", "time-per-token", "total-time")}
    assert times == {"queue-time": "7000", "inference-time": "3000", "time-per-token": "1000", "total-time": "10000"}
    assert line_of(router, "timed") == {
        "request_id": "timed",
        "method": "POST",
        "route": "/generate",
        "status": 200,
        "adapter": None,
        "sequences": 1,
        "prompt_tokens": 3,
        "cached_tokens": 2,
        "generated_tokens": 3,
        "queue_seconds": 7,
        "first_token_seconds": 9,
        "total_seconds": 10,
        "finish_reason": "length",
        "error": None,
    }
    assert {key: read(*key) - before[key] for key in expected} == expected


def test_a_wait_in_the_router_adds_to_that_in_the_engine(router):
    first, _ = router.start("ahead")
    answer = router.send("behind")
    eventually(lambda: metric(router.http, "tgi_queue_size") == 1)
    router.advance(4)
    router.shard.tell(first, "end")
    second = eventually(lambda: router.shard.admitted[-1] != first and router.shard.admitted[-1])
    router.advance(3)
    router.shard.tell(second, "end", first_token={"queue_seconds": 1, "prefill_seconds": 2})
    assert answer.result().headers["x-queue-time"] == "5000"


@pytest.mark.parametrize(
    ("path", "what", "status", "error"),
    [
        ("/generate", "error", 424, "generation"),
        ("/generate", "invalid", 422, "validation"),
        ("/generate_stream", "error", 200, "generation"),
        ("/generate_stream", "end", 200, None),
    ],
)
def test_each_ending_has_its_id_and_one_line_without_text(router, path, what, status, error):
    request_id = f"{path}:{what}"
    key, answer = router.start(request_id, path, inputs=SECRET)
    router.shard.tell(key, what, f"KeyError: '{SECRET}'")
    assert SECRET in answer.result().text
    assert answer.result().headers["x-request-id"] == request_id
    line = line_of(router, request_id)
    assert (line["route"], line["status"], line["error"]) == (path, status, error)
    assert SECRET not in json.dumps(router.log)


@pytest.mark.parametrize(
    ("path", "body", "route", "status"),
    [
        ("/generate", {"parameters": {"adapter_id": SECRET}}, "/generate", 422),
        ("/v1/chat/completions", {"messages": SECRET}, "/v1/chat/completions", 422),
        (f"/{SECRET}?q={SECRET}", {}, None, 404),
        ("/tokenize", {"inputs": SECRET}, "/tokenize", 200),
    ],
)
def test_requests_that_never_run_are_logged_too(router, path, body, route, status):
    answer = router.send("not safe", path, **body).result()
    line = line_of(router, answer.headers["x-request-id"])
    assert (answer.status_code, line["status"], line["route"]) == (status, status, route)
    assert SECRET not in json.dumps(router.log)


def test_a_client_that_leaves_is_logged(router):
    count = len(router.shard.admitted)
    with post(router.port, "/generate", '{"inputs": [5]}'):
        eventually(lambda: router.shard.admitted[count:])
    (line,) = eventually(lambda: [line for line in router.log if "status=499" in line["text"]])
    assert line["record"]["fields"].items() >= {"error": "dropped", "prompt_tokens": 1, "generated_tokens": 0}.items()


def test_a_connection_that_is_turned_away_is_logged():
    with (
        with_settings("--max-concurrent-requests", "1", SPARE_CONNECTIONS=1, CROWDED_TIMEOUT_SECONDS=600) as crowded,
        ExitStack() as stack,
    ):
        for _ in range(2):
            stack.enter_context(connect(crowded))
        answer = crowded.http.get("/v1/models")
        assert answer.status_code == line_of(crowded, answer.headers["x-request-id"])["status"] == 503


@pytest.mark.parametrize("given", [None, b"", b"x" * 129, b"a status=500", b'a"b', "é".encode()])
def test_an_id_that_is_absent_or_unsafe_is_replaced(router, given):
    headers = {"origin": "https://app.example"} | ({} if given is None else {"x-request-id": given})
    one, other = (router.http.get(f"/v1/models/{SECRET}", headers=headers).headers for _ in range(2))
    assert re.fullmatch("[0-9a-f]{32}", one["x-request-id"])
    assert one["x-request-id"] != other["x-request-id"]
    assert one["access-control-expose-headers"] == "x-request-id"
    assert line_of(router, one["x-request-id"])["route"] == "/v1/models/{name:path}"


def test_the_shards_counters_go_on_through_its_restarts(router):
    fields = ["preemptions", "draft_tokens", "accepted_draft_tokens", "prompt_tokens", "prefix_hit_tokens"]
    names = [*fields[:3], "prefix_cache_query_tokens", "prefix_cache_hit_tokens"]

    def read(shards_count):
        router.shard.stats = {field: shards_count * factor for factor, field in enumerate(fields, 1)}
        (total,) = {metric(router.http, f"tgi_{name}") / factor for factor, name in enumerate(names, 1)}
        return total, metric(router.http, "tgi_shard_restarts")

    assert [read(5), read(8)] == [(5, 0), (8, 0)]
    router.shard.instance += 1  # while idle, and its successor has already counted further
    assert read(9) == (17, 1)
    for _ in range(2):  # between two scrapes
        key, answer = router.start("resumed")
        router.shard.tell(key, "restart")
        eventually(lambda key=key: router.shard.admitted.count(key) == 2)
        router.shard.tell(key, "end")
        assert answer.result().status_code == 200
    assert read(1) == (18, 3)


def served_order(router, priorities):
    """Queues a request for each priority behind a running one, and returns their indexes in the order served."""
    running, _ = router.start("running")
    connections = []
    for index, priority in enumerate(priorities):
        connections.append(post(router.port, "/v1/completions", json.dumps({"prompt": [5], "priority": priority})))
        eventually(lambda index=index: metric(router.http, "tgi_queue_size") == index + 1)
    count = len(router.shard.admitted)
    for position in range(count, count + len(priorities)):
        router.shard.tell(running, "end")
        (running,) = eventually(lambda position=position: router.shard.admitted[position:])
    router.shard.tell(running, "end")
    for connection in connections:
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    keys = router.shard.admitted[count:]
    return [sorted(keys).index(key) for key in keys]


def test_the_routers_queue_goes_by_priority_and_then_by_arrival(router):
    assert served_order(router, [3, 0, -2, 0, 1]) == [2, 1, 3, 4, 0]


def test_a_low_priority_is_overtaken_only_eight_times(router):
    assert served_order(router, [9] + [0] * 10) == [1, 2, 3, 4, 5, 6, 7, 8, 0, 9, 10]


def test_a_request_behind_another_has_the_longer_queue_time_on_a_real_engine():
    flags = ("--max-batch-size", 1, "--max-total-tokens", 2048)
    with serving(FIXTURES / "llama3-tied", *flags) as server, ThreadPoolExecutor(1) as pool:
        first = pool.submit(generate, server.http, max_new_tokens=2000, ignore_eos=True)
        eventually(lambda: metric(server.http, "tgi_batch_current_size"))
        second = generate(server.http)
        assert int(second.headers["x-queue-time"]) > int(first.result().headers["x-queue-time"])
