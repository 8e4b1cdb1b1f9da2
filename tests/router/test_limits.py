"""Each limit in docs/api.md holds at its edge, and a stream that runs meanwhile is not harmed."""

import json
import re
import select
import socket
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import pytest

from tests.router.helpers import HELLO, eventually, generate, metric
from tests.router.test_faults import post, scripted

HEAD = b"POST /tokenize HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n"
BODY = b'{"inputs": "a"}'
TOKENIZE = HEAD + b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = HEAD + b"transfer-encoding: chunked\r\n\r\nf\r\n%b\r\n0\r\n\r\n" % BODY
INFO = b"GET /info HTTP/1.1\r\nhost: test\r\n\r\n"


def with_settings(*flags, **settings):
    changes = "".join(f"settings.{name} = {value};" for name, value in settings.items())
    return scripted(
        *flags, program=f"from tgi_router import settings; {changes} from tgi_router.cli import main; main()"
    )


@pytest.fixture(scope="module")
def router():
    with with_settings("--max-concurrent-requests", "200") as running:
        yield running


@pytest.fixture(scope="module")
def impatient():
    with with_settings(CLIENT_TIMEOUT_SECONDS=3, IDLE_CONNECTION_SECONDS=6) as running:
        yield running


def connect(router, data=b""):
    connection = socket.create_connection(("127.0.0.1", router.port), timeout=60)
    connection.sendall(data)
    return connection


def status(connection, data=b""):
    connection.sendall(data)
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionError):
        while more := connection.recv(1 << 16):
            data += more
    return data


@contextmanager
def bystander(router):
    request_id, answer = router.start("/generate_stream")
    yield
    router.shard.tell(request_id, "end", "unharmed")
    assert '"generated_text":"unharmed"' in answer.result().text


def native(**parameters):
    return "/generate", {"inputs": "a", "parameters": parameters}


def chat(**fields):
    return "/v1/chat/completions", {"messages": HELLO, **fields}


def padded(size):
    return "/generate", {"inputs": "a", "x": " " * (size - len('{"inputs": "a", "x": ""}'))}


def nested(levels):
    return "/generate", {"inputs": "a", "x": json.loads("[" * (levels - 1) + "0" + "]" * (levels - 1))}


def schema(size):
    return {"title": "x" * (size - len('{"title": ""}'))}


def tools(count, **parameters):
    return [{"function": {"name": f"f{number}", "parameters": parameters}} for number in range(count)]


# The request of a size, the limit, and the refusal past it.
LIMITS = {
    "body": (padded, 2_000_000, 413, "2000000 bytes"),
    "depth": (nested, 200, 400, "recursion limit"),
    "structures": (lambda size: ("/generate", {"inputs": "a", "x": [[]] * (size - 4)}), 65_536, 413, "65536"),
    "prompt": (lambda size: ("/generate", {"inputs": [1] * size}), 99, 422, "less than 99 tokens"),
    "stop strings": (lambda size: native(stop=["x"] * size), 4, 422, "up to 4"),
    "stop length": (lambda size: native(stop=["é" * size]), 1024, 422, "up to 1024"),
    "chat stop length": (lambda size: chat(stop="é" * size), 1024, 422, "up to 1024"),
    "regex": (lambda size: native(grammar={"type": "regex", "value": "x" * size}), 500_000, 422, "up to 500000"),
    "schema": (lambda size: native(grammar={"type": "json", "value": schema(size)}), 500_000, 422, "up to 500000"),
    "model": (lambda size: chat(model="m" * size), 512, 422, "up to 512"),
    "n": (lambda size: chat(n=size), 128, 422, "<= 128"),
    "best_of": (lambda size: ("/v1/completions", {"prompt": "a", "best_of": size}), 128, 422, "<= 128"),
    "prompts": (lambda size: ("/v1/completions", {"prompt": ["a"] * size}), 4, 422, "batch size of 4"),
    "logit_bias": (
        lambda size: chat(logit_bias={"0" * (n // 500) + str(n % 500): 1 for n in range(size)}),
        1024,
        422,
        "up to 1024",
    ),
    "tools": (lambda size: chat(tools=tools(size), tool_choice="none"), 128, 422, "at most 128"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_limit_is_served_and_one_more_is_refused(router, name):
    make, limit, refusal, words = LIMITS[name]

    def send(size):
        path, body = make(size)
        return router.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    with bystander(router):
        count = len(router.shard.admitted)
        refused = send(limit + 1)
        assert (refused.status_code, words in refused.text) == (refusal, True), refused.text
        assert len(router.shard.admitted) == count
        answer = router.pool.submit(send, limit)
        wanted = limit if name in ("n", "best_of", "prompts") else 1
        eventually(lambda: answer.done() or len(router.shard.admitted) == count + wanted)
        for request_id in router.shard.admitted[count:]:
            router.shard.tell(request_id, "end")
        assert answer.result().status_code == 200, answer.result().text


def test_too_many_messages_and_too_large_tools_are_refused(router):
    with bystander(router):
        for (path, body), words in (
            (chat(messages=HELLO * 8193), "at most 8192"),
            (chat(tools=tools(2, **schema(250_000))), "up to 500000"),
        ):
            assert words in router.http.post(path, json=body).text


def test_a_body_that_is_announced_too_large_is_refused_before_it_is_sent(router):
    with connect(router) as connection:
        assert status(connection, HEAD + b"content-length: 1000000000000\r\n\r\n") == 413


@pytest.mark.parametrize("start", [INFO[:-2], HEAD + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"])
def test_endless_headers_and_trailers_are_refused(router, start):
    with bystander(router), connect(router, start) as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"x: %b\r\n" % (b"a" * 60_000))


def test_large_headers_are_served_again_and_again(router):
    with connect(router) as connection:
        assert [status(connection, INFO[:-2] + b"x: %b\r\n\r\n" % (b"a" * 60_000)) for _ in range(3)] == [200] * 3
        assert status(connection, INFO[:-2] + b"x: " + b"a" * 65_536) == 400


def test_requests_that_are_sent_at_once_are_answered_in_turn(router):
    last = INFO[:-2] + b"connection: close\r\n\r\n"
    large = HEAD + b"content-length: 1500000\r\n\r\n" + BODY.ljust(1_500_000)
    with connect(router, TOKENIZE * 64 + large + CHUNKED + last) as connection:
        assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(connection)) == [b"200"] * 67


def test_what_waits_behind_an_open_request_is_not_read_without_end(router):
    count = len(router.shard.admitted)
    with post(router.port, "/generate", BODY.decode()) as connection, pytest.raises(TimeoutError):
        eventually(lambda: router.shard.admitted[count:])
        connection.settimeout(0.5)
        connection.sendall(INFO * 1_000_000)
    router.shard.tell(router.shard.admitted[count], "end")


def test_a_client_that_leaves_cancels_its_request_though_another_waits_behind_it(router):
    count = len(router.shard.admitted)
    with connect(router, TOKENIZE.replace(b"tokenize", b"generate") + INFO):
        (request_id,) = eventually(lambda: router.shard.admitted[count:])
    eventually(lambda: request_id not in router.shard.running)


@pytest.mark.parametrize("rest", [TOKENIZE.removeprefix(HEAD), CHUNKED.removeprefix(HEAD)])
def test_an_offer_of_http_2_is_passed_over(router, rest):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
    with connect(router) as connection:
        assert [status(connection, HEAD + offer + rest) for _ in range(2)] == [200, 200]
        assert status(connection, b"CONNECT test:80 HTTP/1.1\r\n\r\n") == 400


def test_slow_senders_are_cut_off_while_a_long_generation_is_not(impatient):
    with bystander(impatient), ExitStack() as stack:
        starts = [b"", HEAD, TOKENIZE[:-1], INFO + TOKENIZE[:-1], INFO + HEAD]
        slow = [stack.enter_context(connect(impatient, start)) for start in starts]
        refused = stack.enter_context(connect(impatient))
        assert status(refused, TOKENIZE[:-1].replace(b"json", b"yaml")) == 415
        refused.sendall(b"}")
        dripping = stack.enter_context(connect(impatient, HEAD + b"content-length: 100000\r\n\r\n"))
        with pytest.raises(ConnectionError):
            eventually(lambda: dripping.sendall(b" "))
        assert [read_until_closed(each).count(b"HTTP/1.1") for each in [*slow, refused]] == [0, 0, 0, 1, 1, 0]


def test_an_idle_connection_outlasts_the_time_for_sending():
    with with_settings(CLIENT_TIMEOUT_SECONDS=3) as router, connect(router) as idle:
        assert status(idle, TOKENIZE) == 200
        with connect(router) as silent:
            assert read_until_closed(silent) == b""
        assert status(idle, TOKENIZE) == 200


def test_a_client_that_does_not_read_is_cut_off(impatient):
    with bystander(impatient):
        count, dropped = len(impatient.shard.admitted), metric(impatient.http, "tgi_request_failure", err="dropped")
        with post(impatient.port, "/generate_stream", BODY.decode()):
            (request_id,) = eventually(lambda: impatient.shard.admitted[count:])
            impatient.shard.tell(request_id, "token", "x" * 30_000_000)  # more than the sockets hold
            eventually(lambda: metric(impatient.http, "tgi_request_failure", err="dropped") > dropped)


def test_past_the_limit_on_connections_only_newcomers_are_refused_and_health_answers():
    flags = "--max-concurrent-requests", "2"
    with with_settings(*flags, SPARE_CONNECTIONS=2, CLIENT_TIMEOUT_SECONDS=600) as router, bystander(router):
        with ExitStack() as stack:
            served = [stack.enter_context(connect(router)) for _ in range(3)]
            assert [status(connection, INFO) for connection in served] == [200] * 3
            first, *_ = [stack.enter_context(connect(router)) for _ in range(17)]
            assert read_until_closed(first) == b""
            assert router.http.get("/v1/models").status_code == generate(router.http).status_code == 503
            assert {router.http.get(path).status_code for path in ("/health", "/ping", "/info", "/metrics")} == {200}
            assert [status(connection, TOKENIZE) for connection in served] == [200] * 3
        eventually(lambda: router.http.get("/v1/models").status_code == 200)


def test_slow_senders_give_way_to_other_clients():
    settings = {"SPARE_CONNECTIONS": 2, "CROWDED_TIMEOUT_SECONDS": 2, "CLIENT_TIMEOUT_SECONDS": 600}
    with with_settings("--max-concurrent-requests", "2", **settings) as router, bystander(router), ExitStack() as stack:
        idle = stack.enter_context(connect(router))
        assert status(idle, INFO) == 200
        slowest, _ = (stack.enter_context(connect(router, HEAD)) for _ in range(2))
        eventually(lambda: router.http.get("/v1/models").status_code == 200)
        assert (read_until_closed(slowest), status(idle, INFO)) == (b"", 200)


def test_large_bodies_share_a_budget_that_small_ones_do_not_need():
    with with_settings("--max-concurrent-requests", "2", "--payload-limit", "100000") as router:

        def tokenize(size):
            return router.http.post("/tokenize", json={"inputs": "a", "x": " " * size}).status_code

        unfinished = HEAD + b"content-length: 90000\r\n\r\n" + BODY.ljust(89_999)
        with ExitStack() as stack:
            three = [stack.enter_context(connect(router, unfinished)) for _ in range(3)]
            (refused,), _, _ = select.select(three, [], [], 60)
            assert (status(refused), tokenize(60_000)) == (429, 200)
            three.remove(refused)
            assert status(three[0], b" ") == 200
        eventually(lambda: tokenize(99_000) == 200)
        assert [tokenize(99_000) for _ in range(3)] == [200] * 3


def test_a_place_is_free_as_soon_as_its_answer_is_sent():
    head = b"POST /tokenize HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\ncontent-length: 14\r\n"
    both = b"".join(head + b'connection: %b\r\n\r\n{"inputs":"a"}' % then for then in (b"keep-alive", b"close"))
    with with_settings("--max-concurrent-requests", "1") as router, connect(router, both) as connection:
        assert read_until_closed(connection).count(b"HTTP/1.1 200") == 2


def test_health_answers_while_every_place_is_taken(tiny):
    stream = json.dumps({"prompt": "a", "n": 32, "ignore_eos": True, "stream": True})
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(post(tiny.server.port, "/v1/completions", stream))
        eventually(lambda: metric(tiny.http, "tgi_batch_current_size") + metric(tiny.http, "tgi_queue_size") >= 128)
        assert tiny.http.get("/health").status_code == 200
        assert generate(tiny.http).status_code == 429
    eventually(lambda: not metric(tiny.http, "tgi_kv_cache_used_tokens"))
