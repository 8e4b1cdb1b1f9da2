"""Work that grows with a request is stopped half way, and other requests must still be answered."""

import json
from contextlib import contextmanager

import orjson
import pytest

from tests.router.helpers import eventually
from tests.router.test_faults import scripted
from tgi_router.api.openai.requests import CompletionRequest
from tgi_router.http.bodies import read_as
from tgi_router.http.errors import BodyError
from tgi_router.slices import serialised

# On a worker thread, a function waits while a file has its name, and shows that it does with a second file.
GATED = """
import pathlib, threading, time
from tgi_backends.text.chat import Chat
from tgi_router.http import bodies
from tgi_router.cli import main
from tgi_router.api.tgi import generate, tokenize
from tgi_router.api.openai import completions
from tgi_router.outputs.pieces import PieceReader

def gate(owner, name):
    function, closed = getattr(owner, name), pathlib.Path({folder!r}, name)
    def wait(*args):
        while closed.exists() and threading.current_thread() is not threading.main_thread():
            closed.with_suffix(".reached").touch()
            time.sleep(0.01)
        return function(*args)
    setattr(owner, name, wait)

gate(PieceReader, "_score"), gate(generate, "write_details"), gate(bodies, "slices"), gate(tokenize, "_write_tokens")
gate(completions, "_find_offsets"), gate(Chat, "_encode")
main()
"""
CHAT = {"messages": [{"role": "user", "content": "a"}]}
ECHO = {"prompt": [5] * 90, "echo": True, "logprobs": 5}


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    with scripted("--max-concurrent-requests", "2", program=GATED.format(folder=str(folder))) as running:
        running.gates = folder
        yield running


@pytest.fixture(scope="module")
def router_with_room(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    with scripted(program=GATED.format(folder=str(folder))) as running:
        running.gates, running.shard.ends_at_once = folder, True
        yield running


@contextmanager
def closed(router, name):
    """Gives a function that waits until the router has reached the gate."""
    gate, reached = router.gates / name, router.gates / f"{name}.reached"
    reached.unlink(missing_ok=True)
    gate.touch()
    try:
        yield lambda: eventually(reached.exists)
    finally:
        gate.unlink()


def another_is_answered(router):
    request_id, answer = router.start("/generate_stream")
    router.shard.tell(request_id, "end", "quick")
    return '"generated_text":"quick"' in answer.result().text


@pytest.mark.parametrize(
    ("gate", "path", "body", "length"),
    [
        ("_find_offsets", "/v1/completions", ECHO, 1),
        ("_find_offsets", "/v1/completions", ECHO | {"stream": True}, 1),
        ("_score", "/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 5}, 50),
        ("write_details", "/generate", {"inputs": "a", "parameters": {"details": True, "top_n_tokens": 5}}, 50),
    ],
)
def test_writing_a_large_answer_stops_no_stream(router, gate, path, body, length):
    count = len(router.shard.admitted)
    with closed(router, gate) as reach:
        large = router.pool.submit(router.http.post, path, json=body)
        router.shard.tell(eventually(lambda: router.shard.admitted[count:])[0], "end", "x" * length)
        reach()
        assert another_is_answered(router)
        assert not large.done()
    assert large.result().status_code == 200
    assert f'{"x" * length}"' in large.result().text


@pytest.mark.parametrize(("path", "field"), [("/generate", "inputs"), ("/v1/completions", "prompt")])
def test_checking_many_token_ids_stops_no_stream(router, path, field):
    with closed(router, "slices") as reach:
        large = router.pool.submit(router.http.post, path, json={field: [5] * 500_000})
        reach()
        assert another_is_answered(router)
    assert (large.result().status_code, "Given: 500000" in large.result().text) == (422, True)


@pytest.mark.parametrize("path", ["/tokenize", "/chat_tokenize"])
def test_tokenising_takes_a_place(router, path):
    text = "a" * 4000  # less would be tokenised on the event loop, where the gate would stop everyone
    body = {"inputs": text, "messages": [{"role": "user", "content": text}]}
    request_id, answer = router.start()
    with closed(router, "_write_tokens") as reach:
        first = router.pool.submit(router.http.post, path, json=body)
        reach()
        assert router.http.post(path, json=body).status_code == 429
    router.shard.tell(request_id, "end")
    assert (first.result().status_code, answer.result().status_code) == (200, 200)


@pytest.mark.parametrize("size", [20_000, 300_000])
def test_a_small_request_passes_large_ones_that_hold_their_threads(router_with_room, size):
    router = router_with_room
    with closed(router, "_write_tokens") as reach:
        body = {"inputs": " the" * (size // 4)}
        large = [router.pool.submit(router.http.post, "/tokenize", json=body) for _ in range(3)]
        reach()
        for _ in range(5):  # by the last, all three have arrived
            assert router.http.post("/generate", json={"inputs": "a", "padding": " " * 2400}).status_code == 200
        assert not any(one.done() for one in large)
    assert [one.result().status_code for one in large] == [200] * 3


@pytest.mark.parametrize(
    ("gate", "path", "large", "small"),
    [
        ("_encode", "/v1/chat/completions", CHAT | {"padding": " " * 4000}, CHAT),
        ("_find_offsets", "/v1/completions", ECHO, ECHO | {"prompt": [5]}),
    ],
)
def test_a_small_request_passes_a_large_one_in_the_same_step(router_with_room, gate, path, large, small):
    router = router_with_room
    with closed(router, gate) as reach:
        held = router.pool.submit(router.http.post, path, json=large)
        reach()
        assert router.http.post(path, json=small, timeout=15).status_code == 200
        assert not held.done()
    assert held.result().status_code == 200


def test_a_long_list_is_read_whole_and_its_fault_is_located():
    ids = list(range(5000))
    assert read_as(CompletionRequest, {"prompt": ids}).prompt == ids
    with pytest.raises(BodyError, match=r"prompt\[5000\]: Input should be greater than or equal to 0"):
        read_as(CompletionRequest, {"prompt": [*ids, -1]})
    with pytest.raises(BodyError, match=r"prompt\[1\]\[5000\]: Input should be a valid integer"):
        read_as(CompletionRequest, {"prompt": [ids, [*ids, None]]})


@pytest.mark.parametrize("length", [0, 1024, 1025, 2048, 5000])
def test_slices_join_to_the_same_json(length):
    value = {"a": {"b": [{"c": [number]} for number in range(length)], "d": None}, "e": "é"}
    assert json.loads(orjson.dumps(serialised(value))) == value
