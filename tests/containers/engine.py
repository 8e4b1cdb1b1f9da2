"""Docker and Compose, as a user runs them."""

import json
import os
import secrets
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from tests.launcher.running import wait_for
from tests.support.server import free_port

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(*command, environ=None):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environ, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout.strip()


def docker(*arguments):
    return run("docker", *arguments)


class Container:
    def __init__(self, identifier):
        self.id = identifier

    def inspect(self):
        return json.loads(docker("inspect", self.id))[0]

    @property
    def log(self):
        return subprocess.check_output(["docker", "logs", self.id], stderr=subprocess.STDOUT, text=True)

    def exec(self, *command):
        return docker("exec", self.id, *command)

    def python(self, source):
        return self.exec("python", "-c", source)

    def signal_rank(self, name):
        self.python(
            f"import psutil; [each.{name}() for each in psutil.Process(1).children() if 'RANK' in each.environ()]"
        )

    def wait_for_log(self, text, count=1):
        wait_for(lambda: self.log.count(text) >= count, text)

    def wait_until_healthy(self):
        """As the engine judges it, by the service's own check."""

        def is_healthy():
            facts = self.inspect()
            state = facts["State"]
            assert state["Status"] in ("running", "restarting", "created") and facts["RestartCount"] < 3, self.log
            return state["Health"]["Status"] == "healthy"

        wait_for(is_healthy, "the health check")
        return self


class Stack:
    """A Compose file under a project name of its own. `changes` are merged into its services."""

    def __init__(self, file, folder, changes, variables=()):
        self.name = f"lightshard-test-{secrets.token_hex(4)}"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=240, trust_env=False)
        overrides = folder / f"{self.name}.yaml"
        overrides.write_text(yaml.safe_dump({"services": changes}))
        self._command = ["docker-compose", "--project-name", self.name, "--file", file, "--file", overrides]
        # Nothing else of this shell, whose tokens and model the files would pick up.
        self._environ = {name: os.environ[name] for name in os.environ if name.startswith(("PATH", "HOME", "DOCKER"))}
        self._environ |= {"LISTEN": f"127.0.0.1:{self.port}", **dict(variables)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        try:
            print(self.compose("logs", "--tail=80"))  # which pytest shows if the test fails
        finally:
            self.compose("down", "--volumes", "--timeout=0")

    def __getitem__(self, service):
        return Container(self.compose("ps", "--all", "--quiet", service))

    def compose(self, *arguments):
        return run(*self._command, *arguments, environ=self._environ)

    def up(self, *services):
        self.compose("up", "--detach", "--no-build", "--pull=never", *services)
        return self

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health", timeout=20).is_success

    def wait_until_healthy(self):
        def is_healthy():
            assert not self.compose("ps", "--quiet", "--status=dead", "--status=restarting")
            assert self.compose("ps", "--quiet", "--status=running")
            return self.is_healthy()

        wait_for(lambda: time.sleep(0.5) or is_healthy(), "/health")
        return self
