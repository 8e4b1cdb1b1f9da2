"""The Compose stacks, without a container engine: our services' commands and health checks run on the host."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from tests.launcher.running import BIN, LLAMA, Running
from tests.support.server import free_port
from tgi_launcher.parsing import parse_flags

DEPLOY = Path(__file__).parents[2] / "deploy"
STACKS = sorted(path.name for path in DEPLOY.glob("compose.*.yaml"))
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
NOBODY = 54321  # a user id with no name
# Under root, become a user who can read the checkout and write nothing of it, as on a read-only root.
AS_USER = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
AS_USER += " --inh-caps +dac_read_search --ambient-caps +dac_read_search"


def service(stack, name):
    text = re.sub(
        r"\$\{(\w+):-(.*?)\}",
        lambda match: "org/model" if match[1] == "MODEL_ID" else match[2] or "''",
        (DEPLOY / stack).read_text(),
    )
    spec = yaml.safe_load(text.replace("$$", "$"))["services"][name]
    base = service(spec["extends"]["file"], spec["extends"]["service"]) if "extends" in spec else {}
    return base | spec | {"environment": base.get("environment", {}) | spec.get("environment", {})}


def image_environment():
    lines = re.findall(r"^ENV (.*)$", DOCKERFILE[DOCKERFILE.index("AS runtime") : DOCKERFILE.index("AS cpu")], re.M)
    return dict(pair.split("=") for line in lines for pair in shlex.split(line))


class Host:
    """Stands in for a container: its writable folders lie under one temporary root, and its port is on loopback."""

    def __init__(self, root):
        self.root, self.port = root, free_port()
        repository = root / "data/hub/models--org--model"
        shutil.copytree(LLAMA, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        root.chmod(0o755)
        for folder in ("data", "tmp", "run/lightshard"):
            (root / folder).mkdir(parents=True, exist_ok=True)
            (root / folder).chmod(0o1777)

    def inside(self, text):
        return re.sub(r"^(?=/(data|tmp|run/lightshard)\b)", str(self.root), text)

    def run(self, spec, command):
        environ = {name: self.inside(value) for name, value in (image_environment() | spec["environment"]).items()}
        environ |= {"PATH": f"{BIN}:{os.defpath}", "TMPDIR": self.inside("/tmp"), "PORT": str(self.port)}
        user = AS_USER.split() if os.geteuid() == 0 else []
        return Running([*user, *map(self.inside, command)], environ | {"HOSTNAME": "127.0.0.1"}, cwd=self.root)

    def start(self, spec):
        entrypoint = spec.get("entrypoint") or json.loads(re.search(r"^ENTRYPOINT (.*)$", DOCKERFILE, re.M)[1])
        return self.run(spec, [*entrypoint, *spec.get("command", [])])

    def healthy(self, spec):
        kind, *command = spec["healthcheck"]["test"]
        with self.run(spec, ["sh", "-c", *command] if kind == "CMD-SHELL" else command) as check:
            return check.process.wait(60) == 0


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as root:
        yield Host(Path(root))


def has_compose_2():
    command = ["docker-compose", "version", "--short"]
    return shutil.which(command[0]) and not subprocess.check_output(command).startswith(b"1.")


@pytest.mark.skipif(not has_compose_2(), reason="docker-compose 2 or later is not installed")
@pytest.mark.parametrize("stack", STACKS)
def test_compose_accepts_the_stack(stack):
    output = subprocess.check_output(["docker-compose", "-f", DEPLOY / stack, "config", "--format", "json"])
    for name, spec in json.loads(output)["services"].items():
        assert "healthcheck" in spec, name
        assert all(Path(each["source"]).exists() for each in spec.get("volumes", []) if each["type"] == "bind")
        assert "build" not in spec or f" AS {spec['build']['target']}\n" in DOCKERFILE


@pytest.mark.parametrize("stack", STACKS)
def test_the_api_takes_a_key_and_our_services_are_not_root(stack):
    specs = [service(stack, name) for name in yaml.safe_load((DEPLOY / stack).read_text())["services"]]
    apis = [spec for spec in specs if "$PORT/health" in str(spec["healthcheck"])]
    assert {"API_KEY" in api["environment"] for api in apis} == {True}
    assert {spec["user"] for spec in specs if spec["image"].startswith("lightshard")} == {"1000:1000"}


def test_the_gpu_stack_asks_for_a_shard_per_card():
    spec = service("compose.gpu.yaml", "server")
    (devices,) = spec["deploy"]["resources"]["reservations"]["devices"]
    assert parse_flags([], spec["environment"]).num_shard == devices["count"] == 2


def test_the_server_becomes_healthy_and_has_every_metric_of_the_dashboard(host):
    spec = service("compose.monitoring.yaml", "server")
    assert not host.healthy(spec)
    with host.start(spec).wait_for_log("Ready at") as server:
        assert host.healthy(spec)
        for inputs, status in (("The ferry", 200), ("", 422)):
            body = {"inputs": inputs, "parameters": {"max_new_tokens": 4}}
            assert httpx.post(f"http://127.0.0.1:{host.port}/generate", json=body, timeout=60).status_code == status
        served = set(re.findall(r"^tgi_\w+", httpx.get(f"http://127.0.0.1:{host.port}/metrics").text, re.M))
        queried = set(re.findall(r"tgi_\w+", (DEPLOY / "monitoring/dashboard.json").read_text()))
        assert len(queried) > 5
        assert queried <= served
        assert server.errors() == []


def test_the_services_under_tgis_router(host):
    tokenizer, shards, router = (service("compose.tgi-router.yaml", name) for name in ("tokenizer", "shards", "router"))
    wanted = dict(argument.split("=") for argument in router["command"])
    with host.start(tokenizer) as export:
        assert export.process.wait(120) == 0, export.log
    assert Path(host.inside(wanted["--tokenizer-name"]), "tokenizer.json").is_file()

    assert not host.healthy(shards)
    with host.start(shards).wait_for_log("Ready at"):
        assert host.healthy(shards)
        assert Path(host.inside(wanted["--master-shard-uds-path"])).is_socket()
    assert not host.healthy(shards)
