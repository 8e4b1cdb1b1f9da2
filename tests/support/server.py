"""The real launcher, on a free port of the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

LAUNCHER = str(Path(sys.executable).parent / "text-generation-launcher")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """`with Server(model, "--num-shard", "2") as server:` gives `.url`, `.log` and `.process`."""

    def __init__(self, model, *args, env=None, timeout=300, launcher=LAUNCHER):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        address = ["--hostname", "127.0.0.1", "--port", str(self.port)]
        program = launcher if isinstance(launcher, list) else [launcher]
        self._command = [*program, "--model-id", str(model), *address, *map(str, args)]
        self._env = {**os.environ, **(env or {})}
        self._timeout = timeout

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")
        self.process = subprocess.Popen(self._command, env=self._env, stdout=self._log, stderr=subprocess.STDOUT)
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _wait_until_ready(self):
        deadline = time.monotonic() + self._timeout
        with httpx.Client(timeout=self._timeout, trust_env=False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    if client.get(f"{self.url}/health").status_code == 200:
                        return
                except httpx.TransportError:
                    pass
                time.sleep(0.1)
        raise AssertionError(f"The server did not start:\n{self.log}")
