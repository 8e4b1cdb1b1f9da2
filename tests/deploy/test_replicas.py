"""Traefik with the shipped files, over two replicas on loopback."""

import shutil
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.deploy.test_compose import DEPLOY, service
from tests.launcher.running import Running
from tests.router.helpers import eventually
from tests.router.test_faults import scripted
from tests.support.server import free_port

pytestmark = pytest.mark.skipif(not shutil.which("traefik"), reason="traefik is not installed")

STACK = "compose.replicas.yaml"


def client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)


@contextmanager
def proxy(folder, ports):
    """Only addresses are changed."""
    port = free_port()
    changes = {'":8080"': f'"127.0.0.1:{port}"', "/etc/traefik": str(folder)}
    changes |= {f"//replica-{number}:80": f"//127.0.0.1:{each}" for number, each in enumerate(ports, start=1)}
    for path in (DEPLOY / "proxy").iterdir():
        text = path.read_text()
        for old in [old for old in changes if old in text]:
            text = text.replace(old, changes.pop(old))
        assert "//replica" not in text
        (folder / path.name).write_text(text)
    assert not changes
    check = httpx.URL(service(STACK, "proxy")["healthcheck"]["test"][-1]).path
    with Running([shutil.which("traefik"), f"--configFile={folder}/traefik.yaml"]) as traefik, client(port) as http:

        def is_up():
            with suppress(httpx.TransportError):
                return http.get(check).is_success and http.get("/ping").is_success

        traefik.wait_until(is_up, "the proxy")
        yield http


def test_a_request_that_a_replica_read_and_left_unanswered_is_sent_again(tmp_path):
    bodies = []

    class HangsUpOnce(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            if len(bodies) > 1:
                self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), HangsUpOnce) as replica, ExitStack() as stack:
        threading.Thread(target=replica.serve_forever).start()
        stack.callback(replica.shutdown)
        http = stack.enter_context(proxy(tmp_path, [replica.server_port] * 2))
        assert http.post("/generate", content=b"question").status_code == 200
    assert bodies == [b"question"] * 2


def test_tokens_pass_at_once_and_an_unhealthy_replica_keeps_its_stream_but_gets_no_more(tmp_path):
    with (
        scripted("--model-id", "first") as first,
        scripted("--model-id", "second") as second,
        proxy(tmp_path, [first.port, second.port]) as http,
    ):
        replicas = {"first": first, "second": second}

        def in_use():
            """Between two checks, the proxy may have no replica at all."""
            answers = [http.get("/info") for _ in range(20)]
            return {answer.is_success and answer.json()["model_id"] for answer in answers}

        with http.stream("POST", "/generate_stream", json={"inputs": "a"}) as stream:
            (busy,) = eventually(lambda: [name for name in replicas if replicas[name].shard.admitted])
            shard, (other,) = replicas[busy].shard, replicas.keys() - {busy}
            lines = (line for line in stream.iter_lines() if line.startswith("data:"))
            shard.tell(shard.admitted[0], "token", "one")
            assert '"one"' in next(lines)
            # The proxy prefers the idle replica anyway, so it is that one's turn to fail.
            replicas[other].shard.broken = True
            eventually(lambda: in_use() == {busy})
            replicas[other].shard.broken, shard.broken = False, True
            eventually(lambda: in_use() == {other})
            shard.tell(shard.admitted[0], "end", "two")
            assert '"two"' in next(lines)
        eventually(lambda: in_use() == {other})
        shard.broken = False
        eventually(lambda: in_use() == {"first", "second"})
