"""The Compose stacks, as files. tests/containers runs them."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tgi_launcher.command_line import parse_command_line

DEPLOY = Path(__file__).parents[2] / "deploy"
STACKS = sorted(path.name for path in DEPLOY.glob("compose.*.yaml"))
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
HAS_COMPOSE = shutil.which("docker-compose") and not subprocess.getoutput("docker-compose version --short").startswith(
    "1."
)


def service(stack, name):
    text = re.sub(
        r"\$\{(\w+):-(.*?)\}",
        lambda match: "org/model" if match[1] == "MODEL_ID" else match[2] or "''",
        (DEPLOY / stack).read_text(),
    )
    spec = yaml.safe_load(text.replace("$$", "$"))["services"][name]
    base = service(spec["extends"]["file"], spec["extends"]["service"]) if "extends" in spec else {}
    return base | spec | {"environment": base.get("environment", {}) | spec.get("environment", {})}


@pytest.mark.skipif(not HAS_COMPOSE, reason="docker-compose 2 or later is not installed")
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


def test_the_gpu_stack_asks_for_a_shard_per_gpu():
    spec = service("compose.gpu.yaml", "server")
    (devices,) = spec["deploy"]["resources"]["reservations"]["devices"]
    assert parse_command_line([], spec["environment"]).read().num_shard == devices["count"] == 2
