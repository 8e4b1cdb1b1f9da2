"""The shortcuts that a stream's tokens take: templates, skipped parsers, and writes straight to the connection."""

import http.client
import json
import random
import socket

import pytest

from tests.router.helpers import eventually, metric
from tests.router.test_faults import IMPATIENT, scripted
from tests.router.test_reasoning import ASK, CALL, SEPARATE, TOOLS, serve
from tgi_router.api.openai.chat import CHAT_COMPLETIONS
from tgi_router.api.openai.completions import COMPLETIONS

WORDS = ["river", " the", "\n", "\n\n", '"', "\\", "%b", "\0", "é", "😀", "<", "</th", "<tool", " ", "EN", "END", "{"]
FAILS_ON_BOOM = (
    "from tgi_router.http.responses import EventTemplate as T; fill = T.fill;"
    "T.fill = lambda self, texts: 1 / 0 if 'boom' in texts else fill(self, texts);"
    + IMPATIENT.replace("CLIENT_TIMEOUT_SECONDS = 2", "CLIENT_TIMEOUT_SECONDS = 60")
)


@pytest.mark.parametrize("special", [True, False])
def test_a_stream_has_the_same_bytes_however_its_tokens_are_grouped(tmp_path, special):
    """The tokens of a sequence that has ended take no shortcut."""
    server, rng = serve(tmp_path, special=special), random.Random(0)
    chats = [ASK, SEPARATE, ASK | TOOLS, SEPARATE | TOOLS, ASK | {"logprobs": True}]
    cases = [(CHAT_COMPLETIONS, body) for body in chats]
    cases += [(COMPLETIONS, {"prompt": "a", "echo": echo}) for echo in (False, True)]
    for _ in range(12):
        thought, answer = ("".join(rng.choices(WORDS, k=12)) for _ in range(2))
        text = rng.choice(["", f"<think>{thought}</think>"]) + answer + rng.choice(["", CALL])
        for route, body in cases:
            body = body | rng.choice([{}, {"stop": ["END", "\n\nriver"]}])
            at_once = server.streamed(body, text, len(text.encode()) + 1, route)
            assert [server.streamed(body, text, size, route) for size in (1, 3)] == [at_once, at_once]


@pytest.fixture(scope="module")
def router():
    with scripted(program=FAILS_ON_BOOM) as running:
        yield running


def begin(router, version="1.1"):
    """The shard's id for a new stream, and its response, of which only the head has been read."""
    count, body = len(router.shard.admitted), json.dumps({"prompt": "a", "stream": True})
    head = f"POST /v1/completions HTTP/{version}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", router.port), timeout=60) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        response = http.client.HTTPResponse(connection)
    key = eventually(lambda: router.shard.admitted[count:])[0]
    router.shard.tell(key, "token", "first")
    response.begin()
    return key, response


def texts(response):
    with response:
        lines = response.read().splitlines()
    return [json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith(b"data: {")]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_reader_that_falls_behind_gets_every_token_in_order(router, version):
    key, response = begin(router, version)
    sent = [f"{number:<100000}" for number in range(120)]  # more than the sockets hold
    name = "tgi_batch_filter_duration_count"
    before = metric(router.http, name)
    for text in sent:
        router.shard.tell(key, "token", text)
    eventually(lambda: metric(router.http, name) >= before + len(sent))
    router.shard.tell(key, "end")
    assert texts(response) == ["first", *sent, ""]


def test_a_fault_in_writing_one_stream_ends_that_stream_alone(router):
    (faulty, cut), (other, whole) = begin(router), begin(router)
    admitted = len(router.shard.admitted)
    router.shard.tell(faulty, "token", "boom")
    with pytest.raises(http.client.IncompleteRead):
        texts(cut)
    eventually(lambda: faulty not in router.shard.running)
    router.shard.tell(other, "token", "second")
    router.shard.tell(other, "end")
    assert (texts(whole), len(router.shard.admitted)) == (["first", "second", ""], admitted)
