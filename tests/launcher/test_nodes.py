"""One model on two hosts, which are network namespaces joined by a virtual cable."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.launcher.faulty import Faulty, generation, token_ids
from tests.launcher.running import LLAMA, Launcher
from tests.support.fixtures import cases
from tests.support.server import free_port

CASE = cases(LLAMA)[0]
FIRST, SECOND = "192.0.2.1", "192.0.2.2"
IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@contextmanager
def on(host):
    """This thread, and the threads and processes that it starts, use that host's network."""
    with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{host.pid}/ns/net").open() as away:
        assert ctypes.CDLL(None).setns(away.fileno(), 0) == 0
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0


def ip(host, *commands):
    with on(host):
        subprocess.run([IP, "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture
def hosts(monkeypatch):
    """Each namespace lasts as long as a process that waits on our pipe."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # which an earlier test's rank may have set in this process
    probe = ["unshare", "--net", IP, "link", "add", "type", "veth"]
    if not IP or not shutil.which("unshare") or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("needs iproute2, and the privilege to make network namespaces")
    command, pipes = ["unshare", "--net", "sh", "-c", "echo; read _"], subprocess.PIPE
    with ExitStack() as stack:
        hosts = [stack.enter_context(subprocess.Popen(command, stdin=pipes, stdout=pipes)) for _ in range(2)]
        assert [host.stdout.readline() for host in hosts] == [b"\n"] * 2
        ip(hosts[0], f"link add cable type veth peer name cable netns {hosts[1].pid}")
        for host, address in zip(hosts, (FIRST, SECOND), strict=True):
            ip(host, "link set lo up", f"address add {address}/24 dev cable", "link set cable up")
        yield hosts


@pytest.mark.slow
def test_a_stream_outlasts_a_cut_cable_and_a_frozen_remote_rank(hosts):
    flags = ["--nnodes", 2, "--master-addr", FIRST, "--stall-timeout", 4, "--max-restarts", 50, "-g", 500]
    with ExitStack() as stack:
        with on(hosts[1]):
            second = stack.enter_context(Faulty(LLAMA, *flags, "--node-rank", 1))
        stack.enter_context(on(hosts[0]))
        first = stack.enter_context(Faulty(LLAMA, *flags)).wait_for_log("Ready at")
        for junk in (b"GET / HTTP/1.1\r\n\r\n", b'{"kind": "hello", "text": "", "node": 1, "terms": {}}\n'):
            with socket.create_connection((FIRST, 29500), timeout=60) as client:
                client.sendall(junk)
                client.makefile("rb").read()
        first.assert_answers(CASE)

        (answer,) = first.start_together(first.rank(0), [generation(CASE)], steps=3)
        ip(hosts[1], "link set cable down")
        first.wait_for_log("Lost the link to node 1")
        second.wait_for_log("Lost the link to node 0")
        assert first.http.get("/health").status_code == 503
        ip(hosts[1], "link set cable up")
        assert token_ids(answer.result()) == CASE["generated_ids"]

        (answer,) = first.start_together(first.rank(0), [generation(CASE)], steps=3)
        second.rank(1).suspend()
        first.wait_for_log("Node 1: The rank 1 process has made no progress")
        second.process.send_signal(signal.SIGTERM)
        assert token_ids(answer.result()) == CASE["generated_ids"]
        for node in (first, second):
            assert (node.process.wait(120), node.survivors(), node.sockets()) == (0, [], [])


def test_nodes_that_disagree_say_on_what_and_stop(tmp_path):
    model = shutil.copytree(LLAMA, tmp_path / "model", copy_function=shutil.copyfile)
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-5000] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    (model / "config.json").write_bytes((LLAMA / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "lightshard-0.0.1.dist-info").mkdir()
    (tmp_path / "lightshard-0.0.1.dist-info/METADATA").write_text("Name: lightshard\nVersion: 0.0.1\n")
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (
        Launcher(LLAMA, *flags) as first,
        Launcher(model, *flags, "--node-rank", 1, "--dtype", "float16", environ={"PYTHONPATH": tmp_path}) as second,
    ):
        for node in (first, second):
            assert node.process.wait(120) == 1
            (error,) = node.errors()
            for words in ("Lightshard is", "0.0.1 on node 1", "weights", "--dtype is unset on node 0 and float16"):
                assert words in error
            assert "config" not in error
