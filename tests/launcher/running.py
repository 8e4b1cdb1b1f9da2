"""A program under test as a real process: its log, its descendants, and its end."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from tests.support.fixtures import FIXTURES
from tests.support.server import free_port
from tgi_launcher.commands import inherited

LLAMA = FIXTURES / "llama3-tied"
BIN = Path(sys.executable).parent


def wait_for(condition, what, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)


class Running:
    """Has a temporary folder of its own, and a PATH without our programs unless `environ` adds them."""

    def __init__(self, command, environ=(), cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.tmp = self.folder / "tmp"
        self.tmp.mkdir()
        base = inherited(os.environ) | {"PATH": os.defpath, "TMPDIR": str(self.tmp), "HF_HUB_OFFLINE": "1"}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=base | dict(environ),
                cwd=cwd or self.folder,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.descendants = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.note_descendants()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        for process in (self.process, *self.survivors()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.log)  # which pytest shows if the test fails
        self._folder.cleanup()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_until(self, condition, what):
        def met():
            assert self.process.poll() is None, self.log
            return condition()

        try:
            wait_for(met, what)
        except BaseException:
            self.__exit__()  # callers often wait before they enter the context
            raise
        self.note_descendants()
        return self

    def wait_for_log(self, text):
        return self.wait_until(lambda: text in self.log, text)

    def note_descendants(self):
        if self.process.poll() is None:
            self.descendants = psutil.Process(self.process.pid).children(recursive=True)

    def survivors(self):
        alive = []
        for process in self.descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def sockets(self):
        return sorted(path for path in self.tmp.rglob("*") if path.is_socket())

    def errors(self):
        return [line for line in self.log.splitlines() if "ERROR" in line or "Traceback" in line or "panicked" in line]


class Launcher(Running):
    """Ours, or TGI's if `program` names it, on a free loopback port."""

    def __init__(self, model, *flags, environ=(), program=BIN / "text-generation-launcher"):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        address = ["--hostname", "127.0.0.1", "--port", self.port]
        super().__init__([program, "--model-id", model, *address, *flags], environ)

    def rank(self, number):
        """Its newest process, if it has one."""
        if process := self._child(lambda each: each.environ().get("RANK") == str(number)):
            process.rank = number
        return process

    def router(self):
        return self._child(lambda each: "--master-shard-uds-path" in each.cmdline())

    def _child(self, matches):
        self.note_descendants()
        for process in reversed(self.survivors()):
            with contextlib.suppress(psutil.Error):
                if process.ppid() == self.process.pid and matches(process):
                    return process
        return None

    def wait_until_healthy(self):
        def healthy():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health", timeout=60).is_success

        return self.wait_until(healthy, "/health")

    def generate(self, prompt, headers=None, **parameters):
        body = {"inputs": prompt, "parameters": {"details": True, **parameters}}
        response = httpx.post(f"{self.url}/generate", json=body, headers=headers, timeout=240)
        assert response.is_success, response.text
        return response.json()

    def assert_answers(self, case, headers=None):
        answer = self.generate(case["prompt"], headers, max_new_tokens=len(case["generated_ids"]))
        assert [token["id"] for token in answer["details"]["tokens"]] == case["generated_ids"]
        assert answer["generated_text"] == case["text"]
