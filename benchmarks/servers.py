"""Starting the servers under test, on the loopback interface."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

OURS = "Lightshard"
_START_TIMEOUT = 900


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    pid: int | None = None  # None if someone else started it
    start_seconds: float | None = None

    def processes(self) -> list[psutil.Process]:
        if self.pid is None:
            return []
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def peak_bytes(self) -> int:
        return sum(peak_resident_bytes(process.pid) for process in self.processes())


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def lightshard(model: Path, *args: str, env: Mapping[str, str] | None = None) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "tgi_launcher", "--model-id", str(model), "--hostname", "127.0.0.1", *args]
    return serve(OURS, [*command, "--port", "{port}"], env)


@contextmanager
def serve(name: str, command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Run `command`, with a free port in place of `{port}`, from when its `/health` answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log, httpx.Client(trust_env=False, timeout=_START_TIMEOUT) as client:
        started = time.perf_counter()
        words = [word.replace("{port}", str(port)) for word in command]
        process = subprocess.Popen(words, env={**os.environ, **(env or {})}, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _is_healthy(client, url):
                if process.poll() is not None or time.perf_counter() - started > _START_TIMEOUT:
                    log.seek(0)
                    raise SystemExit(f"{name} did not start:\n{log.read()[-3000:].decode(errors='replace')}")
                time.sleep(0.05)
            yield Server(name, url, process.pid, time.perf_counter() - started)
        finally:
            process.terminate()
            process.wait()


def _is_healthy(client: httpx.Client, url: str) -> bool:
    with suppress(httpx.TransportError):
        return client.get(f"{url}/health").status_code == 200
    return False
