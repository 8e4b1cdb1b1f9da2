"""The router alone, over a scripted shard, with its waits shortened."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from tests.router.helpers import events, eventually, generate, metric
from tests.router.scripted_shard import ScriptedShard
from tests.support.fixtures import FIXTURES
from tests.support.server import free_port

IMPATIENT = (
    "from tgi_router import settings; settings.KEEP_ALIVE_SECONDS = 0.2; settings.CLIENT_TIMEOUT_SECONDS = 2;"
    "from tgi_router.cli import main; main()"
)
MODEL = ["--tokenizer-name", str(FIXTURES / "llama3-tied"), "--hostname", "127.0.0.1"]


@contextmanager
def scripted(*flags, program=IMPATIENT, shard=ScriptedShard):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        shard, port = shard(f"{folder}/shard"), free_port()
        command = [sys.executable, "-c", program, *MODEL, "--master-shard-uds-path", f"{folder}/shard"]
        process = subprocess.Popen([*command, "--port", str(port), *flags], stdout=subprocess.PIPE)
        log = []

        def read_log():  # all the time, or the pipe would fill
            for line in process.stdout:
                log.append(json.loads(line))

        reader = threading.Thread(target=read_log)
        reader.start()
        try:
            eventually(lambda: log or not reader.is_alive())
            assert log[0]["text"].startswith("Connected")
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:

                def start(path="/generate"):
                    """Returns the shard's id for a new request, and its answer to come."""
                    count = len(shard.admitted)
                    body = {"inputs": "a", "prompt": "a", "stream": True}
                    answer = pool.submit(http.post, path, json=body)
                    return eventually(lambda: shard.admitted[count:])[0], answer

                yield SimpleNamespace(
                    shard=shard, port=port, http=http, process=process, start=start, pool=pool, log=log
                )
        finally:
            process.kill()
            reader.join()
            process.communicate()
            shard.close()


@pytest.fixture(scope="module")
def router():
    with scripted("--max-batch-size", "2", "--disable-grammar-support") as running:
        yield running


def post(port, path, body, length=None):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    head = (
        f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\ncontent-length: {length or len(body)}"
    )
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_a_new_request_does_not_wait_behind_a_silent_one(router):
    silent, silent_answer = router.start()
    quick, quick_answer = router.start()
    router.shard.tell(quick, "end", "quick")
    assert quick_answer.result().json() == {"generated_text": "quick"}
    router.shard.tell(silent, "end")
    assert silent_answer.result().status_code == 200


def test_requests_past_the_batch_size_queue(router):
    running = [router.start(), router.start()]
    last = router.pool.submit(generate, router.http)
    eventually(lambda: metric(router.http, "tgi_queue_size") == 1)
    assert metric(router.http, "tgi_batch_current_max_tokens") == 150  # 100 each, but the cache holds no more
    count = len(router.shard.admitted)
    for request_id, answer in running:
        router.shard.tell(request_id, "end")
        answer.result()
    router.shard.tell(eventually(lambda: router.shard.admitted[count:])[0], "end", "last")
    assert last.result().json() == {"generated_text": "last"}


def test_a_fault_in_one_choice_reaches_the_client_and_cancels_the_other(router):
    count = len(router.shard.admitted)
    answer = router.pool.submit(generate, router.http, best_of=2, do_sample=True)
    failing, other = eventually(lambda: router.shard.admitted[count:])
    router.shard.tell(failing, "error", "{oops} <b>")
    body = {"error": "Request failed during generation: {oops} <b>", "error_type": "generation"}
    assert (answer.result().status_code, answer.result().json()) == (424, body)
    eventually(lambda: other not in router.shard.running)


def sent_again(router, request_id, times):
    eventually(lambda: router.shard.admitted.count(request_id) == times)
    return router.shard.last_requests


@pytest.mark.parametrize("what", ["restart", "crash"])
def test_a_request_goes_on_from_its_output_when_the_call_is_lost_but_only_once(router, what):
    request_id, answer = router.start("/generate_stream")
    router.shard.tell(request_id, "token", "a")
    router.shard.tell(request_id, what)
    (resumed,) = sent_again(router, request_id, 2)
    assert (resumed.generated_ids, resumed.streamed) == ([1], True)
    router.shard.tell(request_id, "token", "b")
    router.shard.tell(request_id, what)
    *tokens, error = events(answer.result())
    assert [(event["index"], event["token"]["text"]) for event in tokens] == [(1, "a"), (2, "b")]
    assert "crashed twice" in error["error"]


def test_prompts_that_were_in_a_crash_together_are_tried_alone(router):
    (good, good_answer), (bad, bad_answer) = router.start(), router.start()
    router.shard.tell(bad, "restart")
    for suspect, what in ((good, "end"), (bad, "restart")):
        (alone,) = sent_again(router, suspect, 2)
        assert (alone.id, alone.stopping_parameters.max_new_tokens) == (suspect, 1)
        router.shard.tell(suspect, what)
    (whole,) = sent_again(router, good, 3)
    assert (whole.generated_ids, whole.stopping_parameters.max_new_tokens > 1) == ([], True)
    router.shard.tell(good, "end", "done")
    assert (good_answer.result().json(), bad_answer.result().status_code) == ({"generated_text": "done"}, 424)


def test_an_openai_stream_that_has_begun_ends_with_an_error_event(router):
    with post(router.port, "/v1/completions", '{"prompt": "a", "stream": true}') as connection:
        lines = connection.makefile("rb")
        assert b":\n" in lines  # a keep-alive comment, while no token comes
        router.shard.tell(router.shard.admitted[-1], "error", "lost")
        error, done = (next(line for line in lines if line.startswith(b"data:")) for _ in range(2))
    assert json.loads(error[5:])["error"]["type"] == "server_error"
    assert done == b"data: [DONE]\n"


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_the_shard_is_told_when_a_client_leaves(router, path):
    count, dropped = len(router.shard.admitted), metric(router.http, "tgi_request_failure", err="dropped")
    with post(router.port, path, '{"inputs": "a"}'):
        (request_id,) = eventually(lambda: router.shard.admitted[count:])
    eventually(lambda: metric(router.http, "tgi_request_failure", err="dropped") > dropped)
    eventually(lambda: request_id not in router.shard.running)


def test_health_follows_the_shard(router):
    router.shard.broken = True
    response = router.http.get("/health")
    router.shard.broken = False
    assert (response.status_code, response.json()) == (503, {"error": "unhealthy", "error_type": "healthcheck"})
    assert router.http.get("/ping").status_code == 200


def test_grammars_can_be_turned_off(router):
    response = generate(router.http, grammar={"type": "regex", "value": "a"})
    assert response.json()["error"] == "Input validation error: grammar is not supported"


def test_sigterm_lets_open_requests_finish():
    with scripted() as router:
        request_id, answer = router.start()
        router.process.send_signal(signal.SIGTERM)

        def refuses_connections():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", router.port)) != 0

        eventually(refuses_connections)
        router.shard.tell(request_id, "end", "done")
        assert answer.result().json() == {"generated_text": "done"}
        assert router.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "{taken}"], "choose another --port"),
        (["--max-best-of", "0"], "--max-best-of must be"),
        (["--tokenizer-name", "{empty}"], "tokenizer"),
    ],
)
def test_a_bad_start_is_one_error_line(tmp_path, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1], empty=tmp_path) for flag in flags]
        own = ["--port", str(free_port()), "--master-shard-uds-path", str(tmp_path / "shard")]
        result = subprocess.run(
            [sys.executable, "-m", "tgi_router", *MODEL, *own, *flags], capture_output=True, timeout=60
        )
    line = json.loads(result.stdout)
    assert (result.returncode, result.stderr, line["record"]["level"]["name"]) == (1, b"", "ERROR")
    assert words in line["text"]


def test_info_and_metrics_show_the_kernels_and_follow_a_restart():
    def shown():
        info, lines = router.http.get("/info").json(), router.http.get("/metrics").text.splitlines()
        return info["kernels"], info["kernel_fallbacks"], [line for line in lines if line.startswith("tgi_kernel")]

    in_use = 'tgi_kernels_info{kernels="triton"} 1.0'
    with scripted() as router:
        assert shown() == ("triton", {}, [in_use])
        router.shard.kernels["kernel_fallbacks"] = {"linear (Q4_K)": "reference"}
        router.shard.tell(router.start()[0], "restart")
        router.shard.tell(eventually(lambda: router.shard.admitted[1:])[0], "end")
        fallback = 'tgi_kernel_fallback{kernel="linear (Q4_K)",replacement="reference"} 1.0'
        assert shown() == ("triton", {"linear (Q4_K)": "reference"}, [in_use, fallback])
